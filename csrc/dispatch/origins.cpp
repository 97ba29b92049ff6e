#include "dispatch/origins.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <atomic>
#include <random>

#include "dispatch/labels.h"
#include "kernels/checksum.h"
#include "kernels/indices.h"

namespace anyshard::dispatch {
namespace {

// The origins of the open scope's operands, as one number. 0 outside any scope.
thread_local uint32_t running = 0;

// A parameter's stored checksum counts while this is unchanged. It starts at random, since pickles
// carry the stored one into other processes.
std::atomic<uint64_t>& epoch() {
  static std::atomic<uint64_t> value = std::random_device()();
  return value;
}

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
  static const py::handle attribute = PyUnicode_InternFromString("_anyshard_checksum");
  const py::object stored = py::getattr(parameter, attribute, py::none());
  if (!stored.is_none() && stored.cast<uint64_t>() >> 32 == key) {
    return static_cast<uint32_t>(stored.cast<uint64_t>());
  }
  const auto sum = static_cast<uint32_t>(checksum_of(tensor, 0));
  parameter.attr(attribute) = (key << 32) | sum;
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
      digest += parameter_checksum(owned(THPVariable_Wrap(leaf->variable)));
    } else if (std::isdigit(nodes[i]->name().back()) != 0) {
      for (const auto& edge : nodes[i]->next_edges()) {
        if (edge.is_valid() && std::ranges::count(nodes, edge.function.get()) == 0)
          nodes.push_back(edge.function.get());
      }
    }
  }
  return digest;
}

bool is_index(const at::Tensor& x) {
  return (x.scalar_type() == at::kLong || x.scalar_type() == at::kInt) && can_be_read(x);
}

uint64_t with_plain(uint64_t digest, const Operand& operand) {
  const at::Tensor& x = operand.tensor();
  if (is_index(x)) return checksum_of(x, digest);
  if (x.requires_grad() && !x.is_leaf()) return mixed(digest, parameters_behind(x));
  if (x.requires_grad() || py::type::handle_of(operand.object).ptr() == ParameterClass) {
    return mixed(digest, parameter_checksum(operand.object));
  }
  return digest;
}

// Where a replicated index meets a sharded operand, it is compared as a plain one is. Before then
// it may be a buffer that is only partly filled.
uint64_t with_replicated_indices(uint64_t digest, const Invocation& call) {
  const auto is_cut = [](const Operand& x) {
    return x.is_read && x.label && !is_replicated(x.spec());
  };
  for (const Operand& x : call.operands) {
    if (x.is_read && x.label && is_index(x.tensor()) && is_replicated(x.spec()) &&
        std::ranges::any_of(call.operands, is_cut)) {
      digest = checksum_of(x.tensor(), digest);
    }
  }
  return digest;
}

uint32_t origin_of(const Operand& x) { return as_label(x.label).origin; }

bool writes(Effect effect) { return effect == Effect::kUpdates || effect == Effect::kOverwrites; }

}  // namespace

OriginScope::OriginScope(const Invocation& call, const Step& step) : call_(call), step_(step) {
  if (call.positional > 0 && is_sharded(call.values[0])) first_ = call.operands.data();
  const bool keeps = step.effect == Effect::kKeepsValues && first_ != nullptr;
  for (const Operand& x : call.operands) {
    // A plain tensor that is about to be written may hold anything.
    const bool is_unfilled = x.is_first && first_ == nullptr && writes(step.effect);
    if (!x.is_read || is_unfilled || (keeps && !x.is_first)) continue;
    operands_ = x.label ? mixed(operands_, origin_of(x)) : with_plain(operands_, x);
  }
  if (!keeps && step.effect != Effect::kOverwrites) {
    operands_ = with_replicated_indices(operands_, call);
  }
  running = static_cast<uint32_t>(operands_) | 1;
}

OriginScope::~OriginScope() { running = 0; }

bool OriginScope::is_open() { return running != 0; }

void OriginScope::stamp(py::handle result) const {
  const uint64_t origin = mixed(mixed(operands_, call_.options_digest), step_.name_digest);
  if (first_ != nullptr && writes(step_.effect)) stamp_written(*first_, origin);
  const bool keeps = step_.effect == Effect::kKeepsValues && first_ != nullptr;
  stamp_new(result, keeps ? origin_of(*first_) : origin);
}

// An operand that is returned keeps its own origin.
void OriginScope::stamp_new(py::handle result, uint64_t origin) const {
  if (is_sharded(result)) {
    const auto is_result = [&](const Operand& x) { return x.is_read && x.object.is(result); };
    if (std::ranges::none_of(call_.operands, is_result)) as_label(label_in(result)).origin = origin;
  } else if (is_sequence(result.ptr())) {
    for (PyObject* item : items_of(result.ptr())) stamp_new(item, origin = mixed(origin, 0));
  }
}

// A parameter keeps its origin through training. Ranks may fill a tensor each in its own way, as
// in x[rows_of_this_rank] = values, so of an overwrite only the sharded sources count.
void OriginScope::stamp_written(const Operand& target, uint64_t origin) const {
  if (target.tensor().requires_grad() && target.tensor().is_leaf()) return;
  if (step_.effect == Effect::kOverwrites) {
    origin = origin_of(target);
    for (const Operand& x : call_.operands) {
      if (x.label && !x.object.is(target.object)) origin = mixed(origin, origin_of(x));
    }
  }
  as_label(label_in(target.object)).origin = origin;
}

// A user's own collectives, as within local_map, run with torch functions on.
uint32_t current_origin() { return rules_are_on() ? 0 : running; }

void forget_parameter_checksums() { ++epoch(); }

}  // namespace anyshard::dispatch
