#include "dispatch/steps.h"

#include <c10/util/flat_hash_map.h>
#include <pybind11/stl.h>
#include <torch/csrc/DynamicTypes.h>

#include "dispatch/aten_calls.h"
#include "kernels/checksum.h"

namespace anyshard::dispatch {
namespace {

// Decoding and ragged batches bring new shapes without end. So the cache has two generations of at
// most this many steps. When the young one is full the old one goes, and a step that is used while
// old becomes young again.
constexpr size_t kGeneration = 4096;

struct Entry {
  py::object func;
  std::vector<uint64_t> key;
  std::vector<py::object> held;
  StepPtr step;
};

// By the hash of function and key. Of two entries with one hash, the later replaces the earlier.
using Generation = ska::flat_hash_map<uint64_t, Entry>;

struct Cache {
  Generation young, old;
  int64_t times_forgotten = 0;
};

Cache& cache() {
  static auto* const instance = new Cache;
  return *instance;
}

PyTypeObject* getter_type() {
  static PyTypeObject* const type = Py_TYPE(py::object(hooks().rules.attr("__len__")).ptr());
  return type;
}

// Python makes a new object for each `Tensor.shape.__get__`, so getters are compared by equality.
// Other functions are compared by address.
bool is_getter(PyObject* func) { return Py_TYPE(func) == getter_type(); }

uint64_t hash_of(PyObject* func, const Key& key) {
  return checksum(key.data(), key.size_in_bytes(),
                  is_getter(func) ? py::hash(func) : reinterpret_cast<uintptr_t>(func));
}

bool matches(const Entry& entry, PyObject* func, const Key& key) {
  return std::equal(key.begin(), key.end(), entry.key.begin(), entry.key.end(),
                    std::equal_to<>()) &&
         (entry.func.ptr() == func || (is_getter(func) && entry.func.equal(py::handle(func))));
}

void keep(uint64_t hash, Entry entry) {
  // To free a step may run any Python code, so that waits until the cache is in order again.
  Generation dropped;
  if (cache().young.size() >= kGeneration) {
    dropped.swap(cache().old);
    cache().old.swap(cache().young);
  }
  std::swap(cache().young[hash], entry);
}

void keep(const Invocation& call, const Key& key, std::vector<py::object> held, StepPtr step) {
  for (const Operand& x : call.operands)
    held.push_back(x.label ? x.spec() : py::type::of(x.object));
  for (PyObject* spec : call.given_specs) held.push_back(py::reinterpret_borrow<py::object>(spec));
  keep(hash_of(call.func, key), {py::reinterpret_borrow<py::object>(call.func),
                                 {key.begin(), key.end()},
                                 std::move(held),
                                 std::move(step)});
}

// Between two operations a model's weights push all this out of the processor's cache. So the step
// is fetched while the key is compared.
void prefetch(const Step& step) {
  constexpr size_t kCacheLine = 64;
  for (size_t at = 0; at < sizeof(Step); at += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const char*>(&step) + at);
  }
}

StepPtr find(PyObject* func, const Key& key) {
  const uint64_t hash = hash_of(func, key);
  if (const auto found = cache().young.find(hash); found != cache().young.end()) {
    prefetch(*found->second.step);
    return matches(found->second, func, key) ? found->second.step : nullptr;
  }
  const auto found = cache().old.find(hash);
  if (found == cache().old.end() || !matches(found->second, func, key)) return nullptr;
  Entry entry = std::move(found->second);
  cache().old.erase(found);
  StepPtr step = entry.step;
  keep(hash, std::move(entry));
  return step;
}

// The cache key of a step that does not depend on lengths. In place of each operand's spec it has
// the spec's form, and the position of the first operand with that same spec.
struct KeyOfForms {
  Key key;
  std::vector<py::object> forms;

  explicit KeyOfForms(const Invocation& call) : key(call.key) {
    for (const Operand& x : call.operands) {
      if (!x.label) continue;
      const auto is_alike = [&](const Operand& y) { return y.label && y.spec().is(x.spec()); };
      key[x.key_at] = reinterpret_cast<uintptr_t>(forms.emplace_back(form_of(x.spec())).ptr());
      key.push_back(std::ranges::find_if(call.operands, is_alike) - call.operands.begin());
    }
  }
};

// The arguments of step.py's Operand, after its index and the call's mesh.
py::tuple facts_of(const Operand& operand) {
  const at::Tensor& x = operand.tensor();
  const py::tuple shape(operand.label || x.is_nested() ? 0 : x.dim());
  for (size_t d = 0; d < shape.size(); ++d) shape[d] = x.size(static_cast<int64_t>(d));
  return py::make_tuple(py::type::handle_of(operand.object),
                        operand.label ? operand.spec() : py::none(), shape, x.scalar_type(),
                        x.device(), x.requires_grad(), operand.is_copy());
}

py::object null_for_none(PyObject* object) {
  return py::reinterpret_borrow<py::object>(object == Py_None ? nullptr : object);
}

bool needs_grad(const Operand& operand) { return wants_grad(operand.tensor()); }

std::unique_ptr<Step::Route> route_of(PyObject* placed, const Operand& operand) {
  const auto fields = items_of(placed);  // operand, source, target, shared, is_fresh
  const bool sums = needs_grad(operand) && !items_of(fields[3]).empty();
  if (fields[1] == fields[2] && !sums) return nullptr;
  using Answer =
      std::tuple<bool, bool, std::vector<GroupPtr>, bool, std::string, std::vector<GroupPtr>>;
  auto [moves, may_remember, reducing, is_all_reduce, op, sharing] =
      hooks().route_of(py::handle(placed)).cast<Answer>();
  if (!moves && !sums) return nullptr;
  auto route = std::make_unique<Step::Route>(Step::Route{
      py::reinterpret_borrow<py::object>(fields[1]), py::reinterpret_borrow<py::object>(fields[2]),
      moves, may_remember, std::move(reducing), is_all_reduce, op_named(op)});
  if (!sums) return route;
  route->sharing = std::move(sharing);
  for (PyObject* m : items_of(fields[3]))
    route->shared_mesh_dims |= uint64_t{1} << py::cast<int>(m);
  return route;
}

Step::Placed placed_of(PyObject* placed, const Invocation& call) {
  const auto index = py::cast<size_t>(items_of(placed)[0]);
  TORCH_CHECK(index < call.operands.size(), "a step places an operand that the call lacks");
  const Operand& operand = call.operands[index];
  // Saved-tensor hooks, as for offloading or checkpointing, copy whatever autograd saves, and must
  // not run sharding rules from within a step. Autograd unwraps only tensors that need a gradient,
  // so any other operand that may be saved is passed as a plain alias.
  const bool may_be_saved =
      operand.label && !needs_grad(operand) && std::ranges::any_of(call.operands, needs_grad);
  return {index, may_be_saved, items_of(placed)[4] == Py_True, route_of(placed, operand)};
}

Tracking tracking_of(py::handle given) {
  const auto field = [&](size_t i) { return py::handle(items_of(given.ptr())[i]); };
  const auto name = field(0).cast<std::string>();
  Tracking tracking{.name = interned(name),
                    .name_digest = static_cast<uint32_t>(checksum(name.data(), name.size())),
                    .mesh = field(1).cast<std::shared_ptr<MeshGroups>>(),
                    .spanned = field(2).cast<MeshDims>(),
                    .arrays = field(4).cast<Tensors>(),
                    .keeps_values = field(5).cast<bool>(),
                    .has_cut = field(6).cast<bool>(),
                    .is_assignment = field(7).cast<bool>(),
                    .may_be_alone = field(8).cast<bool>()};
  for (PyObject* use : items_of(field(3).ptr())) {
    tracking.uses.push_back(static_cast<Use>(PyLong_AsLong(use)));
  }
  return tracking;
}

StepPtr step_of(const py::tuple& answer, const Invocation& call) {
  const auto fields = items_of(answer[0].ptr());
  auto step = std::make_shared<Step>();
  step->kind = static_cast<Kind>(py::cast<int>(fields[0]));
  step->result = py::reinterpret_borrow<py::object>(fields[1]);
  step->call = null_for_none(fields[2]);
  step->arguments = null_for_none(fields[3]);
  for (PyObject* placed : items_of(fields[4])) step->placed.push_back(placed_of(placed, call));
  for (PyObject* index : items_of(fields[5])) step->written.push_back(py::cast<size_t>(index));
  step->then = null_for_none(fields[6]);
  step->fits_any_lengths = fields[7] == Py_True;
  if (calls_aten) step->aten_call = aten_call_for(call, *step);
  if (!answer[1].is_none()) step->tracking = tracking_of(answer[1]);
  TORCH_CHECK(!step->tracking || step->tracking->uses.size() == call.operands.size(),
              "a step needs a use for each operand");
  return step;
}

}  // namespace

StepPtr cached_step(const Invocation& call) {
  if (!call.is_cacheable) return nullptr;
  if (StepPtr step = find(call.func, call.key)) return step;
  StepPtr step = find(call.func, KeyOfForms(call).key);
  if (!step) return nullptr;
  if (step->kind == Kind::kWhole) {  // these lengths will have results of their own
    step = std::make_shared<Step>(*step);
    step->seen.clear();
  }
  keep(call, call.key, {}, step);
  return step;
}

StepPtr decided_step(const Invocation& call) {
  const py::tuple facts(call.operands.size());
  for (size_t i = 0; i < facts.size(); ++i) facts[i] = facts_of(call.operands[i]);
  StepPtr step = step_of(
      hooks().decide(py::handle(call.func), call.args(), call.kwargs(), facts, call.is_cacheable),
      call);
  if (!call.is_cacheable) return step;
  keep(call, call.key, {}, step);
  if (step->fits_any_lengths) {
    KeyOfForms general(call);
    keep(call, general.key, std::move(general.forms), step);
  }
  return step;
}

size_t count_steps() { return cache().young.size() + cache().old.size(); }

int64_t times_forgotten() { return cache().times_forgotten; }

void forget_steps() {
  ++cache().times_forgotten;
  Cache dropped;
  dropped.young.swap(cache().young);
  dropped.old.swap(cache().old);
}

}  // namespace anyshard::dispatch
