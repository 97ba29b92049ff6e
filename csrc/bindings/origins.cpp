// A ShardedTensor's origin is a digest of the operations that made it. It travels in the header of
// each collective that an operation makes, so ranks that hold pieces of different tensors find out.
//
// It is no counter, because one rank may compute something alone.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/python_variable.h>

#include <atomic>
#include <random>

#include "bindings/bindings.h"
#include "comm/meeting.h"
#include "kernels/checksum.h"
#include "kernels/copy.h"

namespace anyshard::bindings {
namespace {

// What an operation does to origins. `_sharded/operations.py` has the same list, and the members.
enum class Effect : uint8_t { kComputes, kKeepsValues, kUpdates, kOverwrites };

// The origins of the outermost operation's operands, as one number. 0 outside any operation.
thread_local uint32_t running = 0;

struct Names {
  py::object sharded;    // the class
  py::object parameter;  // the class
  py::object traits;     // gives an operation's Effect, and a digest of its name
  py::object prepare;    // called before an operation on a copy, and under ANYSHARD_CHECK
  py::str origin{"_origin"}, spec{"_spec"}, copy{"_copy"}, replicated{"replicated"},
      checked{"_anyshard_checksum"};
};
const Names* names = nullptr;

uint64_t mixed(uint64_t digest, uint64_t value) { return checksum(&value, sizeof(value), digest); }

// A parameter's stored checksum counts while this is unchanged. It starts at random, since pickles
// carry the stored one into other processes.
std::atomic<uint64_t>& epoch() {
  static std::atomic<uint64_t> value = std::random_device()();
  return value;
}

bool is_sharded(py::handle object) { return py::type::handle_of(object).is(names->sharded); }

bool can_be_read(const at::Tensor& x) {
  return x.is_cpu() && x.layout() == at::kStrided && x.has_storage() && !x.is_nested() &&
         !x.key_set().has(c10::DispatchKey::Python) &&
         !x.key_set().has_any(c10::functorch_transforms_ks);
}

// Reads the parameter once. Replicas that start equal and get equal gradients stay equal.
uint64_t parameter_checksum(py::handle parameter) {
  const at::Tensor& tensor = THPVariable_Unpack(parameter.ptr());
  if (is_sharded(parameter) || !can_be_read(tensor)) return 0;
  // The address tells a copy of the parameter, which has its attributes too, from the parameter.
  const uint64_t key = mixed(epoch(), reinterpret_cast<uintptr_t>(parameter.ptr())) >> 32;
  const py::object stored = py::getattr(parameter, names->checked, py::none());
  if (!stored.is_none() && stored.cast<uint64_t>() >> 32 == key) {
    return static_cast<uint32_t>(stored.cast<uint64_t>());
  }
  const auto sum = static_cast<uint32_t>(checksum_of(tensor, 0));
  parameter.attr(names->checked) = (key << 32) | sum;
  return sum;
}

// The parameters behind a plain result, such as an adapter's B(A(x)), within a few operations of
// it. The search passes only torch's own nodes, whose names end in a digit: behind a collective or
// a custom Function, parameters may rightly differ between ranks.
uint64_t parameters_behind(const at::Tensor& result) {
  constexpr size_t kMostNodes = 32;
  c10::SmallVector<torch::autograd::Node*, kMostNodes> nodes{result.grad_fn().get()};
  uint64_t digest = 0;
  for (size_t i = 0; i < std::min(nodes.size(), kMostNodes); ++i) {
    if (const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(nodes[i])) {
      digest +=
          parameter_checksum(py::reinterpret_steal<py::object>(THPVariable_Wrap(leaf->variable)));
    } else if (std::isdigit(nodes[i]->name().back()) != 0) {
      for (const auto& edge : nodes[i]->next_edges()) {
        if (edge.is_valid() && std::ranges::count(nodes, edge.function.get()) == 0)
          nodes.push_back(edge.function.get());
      }
    }
  }
  return digest;
}

// Digests an operation's arguments.
class Arguments {
 public:
  uint64_t operands = 0;
  uint64_t options = 0;
  bool has_copy = false;
  c10::SmallVector<PyObject*, 4> sharded;

  void add(py::handle object) {
    PyObject* raw = object.ptr();
    if (THPVariable_Check(raw)) {
      is_sharded(object) ? add_sharded(object) : add_plain(object);
    } else if (PyTuple_Check(raw) || PyList_Check(raw)) {
      for (const py::handle item : object) add(item);
    } else if (PySlice_Check(raw)) {
      const auto* slice = reinterpret_cast<PySliceObject*>(raw);
      for (PyObject* part : {slice->start, slice->stop, slice->step}) add(part);
    } else if (PyLong_Check(raw)) {
      options = mixed(options, PyLong_AsUnsignedLongLongMask(raw));
    } else if (PyFloat_Check(raw)) {
      options = mixed(options, std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(raw)));
    } else if (PyUnicode_Check(raw)) {
      const auto word = object.cast<std::string_view>();
      options = checksum(word.data(), word.size(), options);
    } else {
      options = mixed(options, 0);
    }
  }

  // Where a replicated index meets a sharded operand, it is compared as a plain one is. Before
  // then it may be a buffer that is only partly filled.
  void add_replicated_indices() {
    const auto is_whole = [](py::handle x) {
      return x.attr(names->spec).attr(names->replicated).cast<bool>();
    };
    for (PyObject* x : sharded) {
      if (is_index(THPVariable_Unpack(x)) && is_whole(x) && !std::ranges::all_of(sharded, is_whole))
        operands = checksum_of(THPVariable_Unpack(x), operands);
    }
  }

 private:
  static bool is_index(const at::Tensor& x) {
    return (x.scalar_type() == at::kLong || x.scalar_type() == at::kInt) && can_be_read(x);
  }

  void add_sharded(py::handle x) {
    sharded.push_back(x.ptr());
    operands = mixed(operands, x.attr(names->origin).cast<uint32_t>());
    has_copy = has_copy || !x.attr(names->copy).is_none();
  }

  void add_plain(py::handle x) {
    const at::Tensor& tensor = THPVariable_Unpack(x.ptr());
    if (is_index(tensor)) {
      operands = checksum_of(tensor, operands);
    } else if (tensor.requires_grad() && !tensor.is_leaf()) {
      operands = mixed(operands, parameters_behind(tensor));
    } else if (tensor.requires_grad() || py::type::handle_of(x).is(names->parameter)) {
      operands = mixed(operands, parameter_checksum(x));
    }
  }
};

// Gives each new ShardedTensor in `result` an origin. An operand that is returned keeps its own.
void stamp(py::handle result, uint64_t origin, const Arguments& arguments) {
  if (is_sharded(result)) {
    if (std::ranges::count(arguments.sharded, result.ptr()) == 0)
      result.attr(names->origin) = static_cast<uint32_t>(origin);
  } else if (PyTuple_Check(result.ptr()) || PyList_Check(result.ptr())) {
    for (const py::handle item : result) stamp(item, origin = mixed(origin, 0), arguments);
  }
}

// A parameter keeps its origin through training. Ranks may fill a tensor each in its own way, as
// in x[rows_of_this_rank] = values, so of an overwrite only the sharded sources count.
void stamp_written(py::handle target, Effect effect, uint64_t origin, const Arguments& arguments) {
  const at::Tensor& tensor = THPVariable_Unpack(target.ptr());
  if (tensor.requires_grad() && tensor.is_leaf()) return;
  if (effect == Effect::kOverwrites) {
    origin = target.attr(names->origin).cast<uint32_t>();
    for (const py::handle source : arguments.sharded) {
      if (!source.is(target)) origin = mixed(origin, source.attr(names->origin).cast<uint32_t>());
    }
  }
  target.attr(names->origin) = static_cast<uint32_t>(origin);
}

// Gives body(func, args, kwargs), with an origin on what it makes or writes. The operations that
// `body` is made of count as parts of this one.
py::object operate(py::handle body, py::handle func, const py::tuple& args,
                   const py::dict& kwargs) {
  if (running != 0) return body(func, args, kwargs);
  const bool in_place = !kwargs.empty() && py::bool_(kwargs.attr("get")("inplace"));
  const auto [code, name] = names->traits(func, in_place).cast<std::pair<uint8_t, uint32_t>>();
  const auto effect = static_cast<Effect>(code);
  const py::handle first = args.empty() ? py::none().ptr() : PyTuple_GET_ITEM(args.ptr(), 0);
  const bool writes = effect == Effect::kUpdates || effect == Effect::kOverwrites;
  const bool keeps = effect == Effect::kKeepsValues && is_sharded(first);
  Arguments arguments;
  // A plain tensor that is about to be written may hold anything.
  if (is_sharded(first) || !writes) arguments.add(first);
  if (!keeps) {  // a device's number differs between ranks
    for (size_t i = 1; i < args.size(); ++i) arguments.add(PyTuple_GET_ITEM(args.ptr(), i));
    for (const auto& [key, value] : kwargs) {
      const auto word = key.cast<std::string_view>();
      if (word != "out" && word != "device") arguments.add(value);
    }
    if (effect != Effect::kOverwrites) arguments.add_replicated_indices();
  }

  running = static_cast<uint32_t>(arguments.operands) | 1;
  // After a write, autograd rebuilds a view's history. Unless it replays the view, it uses
  // as_strided, whose gradient for an empty piece has no history: that rank would then miss the
  // collectives of a second backward.
  auto& autograd = c10::AutogradState::get_tls_state();
  const auto leave = c10::make_scope_exit([&, replayed = autograd.get_view_replay_enabled()] {
    running = 0;
    autograd.set_view_replay_enabled(replayed);
  });
  autograd.set_view_replay_enabled(true);
  if (arguments.has_copy || checks_every_call()) names->prepare(func, args, kwargs);
  py::object result = body(func, args, kwargs);
  const uint64_t origin = mixed(mixed(arguments.operands, arguments.options), name);
  if (writes && is_sharded(first)) stamp_written(first, effect, origin, arguments);
  stamp(result, keeps ? first.attr(names->origin).cast<uint32_t>() : origin, arguments);
  return result;
}

}  // namespace

uint64_t checksum_of(at::Tensor tensor, uint64_t seed) {
  const at::NoGradGuard no_history;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.stride(d) == 0 && tensor.size(d) > 1) tensor = tensor.narrow(d, 0, 1);
  }
  const at::Tensor values = materialized(tensor).cpu().contiguous();
  return checksum(values.const_data_ptr(), values.nbytes(), seed);
}

// A user's own collectives, as within local_map, run with torch functions on.
uint32_t current_origin() { return rules_are_on() ? 0 : running; }

void forget_parameter_checksums() { ++epoch(); }

void bind_origins(py::module_& module) {
  module.def("start_operations",
             [](py::object sharded, py::object parameter, py::object traits, py::object prepare) {
               names = new Names{std::move(sharded), std::move(parameter), std::move(traits),
                                 std::move(prepare)};
             });
  module.def("operate", operate);
  module.def("checks_every_call", checks_every_call);
}

}  // namespace anyshard::bindings
