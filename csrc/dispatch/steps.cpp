#include "dispatch/steps.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/DynamicTypes.h>

#include "dispatch/labels.h"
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
};

Cache& cache() {
  static auto* const instance = new Cache;
  return *instance;
}

uint64_t hash_of(const Invocation& call) {
  return checksum(call.key.data(), call.key.size_in_bytes(), py::hash(call.func));
}

bool matches(const Entry& entry, const Invocation& call) {
  // Each `Tensor.shape.__get__` is a new object, which equals the others.
  return std::ranges::equal(entry.key, call.key) &&
         (entry.func.ptr() == call.func || entry.func.equal(py::handle(call.func)));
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

// The arguments of step.py's Operand, after its index.
py::tuple facts_of(const Operand& operand) {
  const at::Tensor& x = operand.tensor();
  const py::tuple shape(operand.spec || x.is_nested() ? 0 : x.dim());
  for (size_t d = 0; d < shape.size(); ++d) shape[d] = x.size(static_cast<int64_t>(d));
  return py::make_tuple(py::type::handle_of(operand.object),
                        operand.spec ? operand.spec : py::none(), shape, x.scalar_type(),
                        x.device(), x.requires_grad(), operand.spec && is_copy(operand.object));
}

py::object null_for_none(PyObject* object) {
  return py::reinterpret_borrow<py::object>(object == Py_None ? nullptr : object);
}

Step::Placed placed_of(PyObject* object, const Invocation& call) {
  const auto fields = items_of(object);  // operand, source, target, shared, is_fresh
  const auto index = py::cast<size_t>(fields[0]);
  TORCH_CHECK(index < call.operands.size(), "a step places an operand that the call lacks");
  const auto needs_grad = [](const Operand& operand) {
    return c10::GradMode::is_enabled() && operand.tensor().requires_grad();
  };
  const Operand& operand = call.operands[index];
  const auto differ_in = [&](const char* name) {
    return !py::handle(fields[1]).attr(name).equal(py::handle(fields[2]).attr(name));
  };
  const bool moves = fields[1] != fields[2] && (differ_in("parts") || differ_in("shape"));
  // Saved-tensor hooks (offloading, checkpointing) copy whatever autograd saves. It gives them a
  // plain tensor only where that needs a gradient, and they must not call rules from within a step.
  const bool may_be_saved =
      operand.spec && !needs_grad(operand) && std::ranges::any_of(call.operands, needs_grad);
  return {index, py::reinterpret_borrow<py::object>(object),
          moves || (needs_grad(operand) && !items_of(fields[3]).empty()), may_be_saved,
          fields[4] == Py_True};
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
  step->effect = static_cast<Effect>(answer[1].cast<int>());
  step->name_digest = answer[2].cast<uint32_t>();
  return step;
}

}  // namespace

StepPtr cached_step(const Invocation& call) {
  if (!call.is_cacheable) return nullptr;
  const uint64_t hash = hash_of(call);
  if (const auto found = cache().young.find(hash); found != cache().young.end()) {
    return matches(found->second, call) ? found->second.step : nullptr;
  }
  const auto found = cache().old.find(hash);
  if (found == cache().old.end() || !matches(found->second, call)) return nullptr;
  Entry entry = std::move(found->second);
  cache().old.erase(found);
  StepPtr step = entry.step;
  keep(hash, std::move(entry));
  return step;
}

StepPtr decided_step(const Invocation& call) {
  const py::tuple facts(call.operands.size());
  for (size_t i = 0; i < facts.size(); ++i) facts[i] = facts_of(call.operands[i]);
  StepPtr step =
      step_of(hooks().decide(py::handle(call.func), call.args(), call.kwargs(), facts), call);
  if (call.is_cacheable) {
    keep(hash_of(call), {py::reinterpret_borrow<py::object>(call.func),
                         {call.key.begin(), call.key.end()},
                         {call.held.begin(), call.held.end()},
                         step});
  }
  return step;
}

size_t count_steps() { return cache().young.size() + cache().old.size(); }

void forget_steps() {
  Cache dropped;
  dropped.young.swap(cache().young);
  dropped.old.swap(cache().old);
}

}  // namespace anyshard::dispatch
