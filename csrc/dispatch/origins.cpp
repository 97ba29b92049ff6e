#include "dispatch/origins.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "autograd/aliases.h"
#include "autograd/backward_pass.h"
#include "comm/handshake/claims.h"
#include "dispatch/labels.h"
#include "dispatch/writes.h"
#include "kernels/checksum.h"
#include "kernels/device_fingerprint.h"

namespace anyshard::dispatch {
namespace {

thread_local OriginScope* running = nullptr;

bool is_written(Use use) { return use >= Use::kUpdated; }

bool is_parameter(const Operand& x) {
  return py::type::handle_of(x.object).ptr() == ParameterClass ||
         (x.tensor().requires_grad() && x.tensor().is_leaf());
}

// The parameters that a plain tensor was computed from, a few operations back. The search follows
// only torch's own nodes, whose names end in a digit. Behind a collective or a custom Function,
// parameters may rightly differ between ranks.
Tensors parameters_behind(const at::Tensor& result) {
  constexpr size_t kMostNodes = 32;
  c10::SmallVector<torch::autograd::Node*, kMostNodes> nodes{result.grad_fn().get()};
  Tensors parameters;
  for (size_t i = 0; i < std::min(nodes.size(), kMostNodes); ++i) {
    if (const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(nodes[i])) {
      PyObject* object = leaf->variable.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
      if (object == nullptr || !is_sharded(object)) parameters.push_back(leaf->variable);
    } else if (std::isdigit(nodes[i]->name().back()) != 0) {
      for (const auto& edge : nodes[i]->next_edges()) {
        if (edge.is_valid() && std::ranges::count(nodes, edge.function.get()) == 0)
          nodes.push_back(edge.function.get());
      }
    }
  }
  return parameters;
}

bool is_zero(const Fingerprint& values) { return values.lanes == Fingerprint::Lanes{}; }

// A GPU fingerprint that equals `late` if `operand` turns out to be all zeros, and is zero
// otherwise.
LatePtr if_zero(const LatePtr& operand, const LatePtr& late) {
  return std::make_shared<LateValues>(std::vector{operand, late}, [](auto arrived) {
    return is_zero(arrived[0].fingerprint) ? arrived[1] : LateValues::Values();
  });
}

// A layer's projections all read the same replicated input, so its fingerprint on a GPU is computed
// once and reused.
Claim claim_of_replica(const at::Tensor& piece, const std::string* operation, int operand) {
  struct Reading {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> piece;
    std::tuple<std::pair<int64_t, int64_t>, const void*, uint64_t> state;
    std::weak_ptr<LateValues> late;
  };
  static auto& last = *new std::optional<Reading>;  // the GIL guards it
  if (!is_read_on_device(piece) || is_handed_out(piece) || piece._is_zerotensor()) {
    return claim_of(piece, Claim::kReplica, operation, operand);
  }
  const std::tuple state(state_of(piece), piece.const_data_ptr(), outline_of(piece).exact);
  const bool is_same = last && last->piece._unsafe_get_target() == piece.unsafeGetTensorImpl() &&
                       last->state == state;
  Claim claim =
      claim_of(piece, Claim::kReplica, operation, operand, is_same ? last->late.lock() : nullptr);
  last = Reading{decltype(Reading::piece)(piece.getIntrusivePtr()), state, claim.late};
  return claim;
}

}  // namespace

OriginScope::OriginScope(const Invocation& call, const Tracking& tracking)
    : call_(call), tracking_(tracking), origin_{.mesh = tracking.mesh} {
  Lineage& lineage = origin_.lineage;
  lineage.spanned = tracking.spanned;
  for (size_t i = 0; i < call.operands.size(); ++i) {
    if (is_written(use_of(i))) written_.push_back(i);
    if (!call.operands[i].label || use_of(i) <= Use::kByValue) continue;
    const Lineage& own = *as_label(call.operands[i].label).memory;
    lineage.spanned |= own.spanned;
    lineage.data_parallel |= own.data_parallel;
  }
  // Along DDP's mesh dimensions each rank has its own batch, so nothing is claimed there, unless
  // this operation is itself sharded along them.
  claimed_dims_ = tracking.mesh->dims & ~(lineage.data_parallel & ~tracking.spanned);
  Parts parts;
  for (size_t i = 0; i < call.operands.size(); ++i) {
    const Use use = use_of(i);
    if (use == Use::kIgnored) continue;
    if (call.operands[i].label && use != Use::kByValue) {
      read_sharded(i, parts);
    } else if (can_wait(i)) {
      waiting_.push_back(i);
    } else if (use != Use::kShape && use <= Use::kUpdated) {
      read_plain(i, call.operands[i].tensor(), parts);
    }
  }
  for (const at::Tensor& array : tracking.arrays) {
    parts.push_back(made(claim_of(array, Claim::kOperand, tracking.name)));
  }
  // A write's own claim already covers its numbers.
  if (!call.numbers.empty() && written_.empty() && !tracking.keeps_values) {
    const Fingerprint numbers = fingerprint_of({call.numbers.data(), call.numbers.size()});
    parts.push_back(made(claim_of(numbers, Claim::kNumbers, tracking.name)));
  }
  lineage.claims = joined(parts);
  origin_.digest = static_cast<uint32_t>(operands_) | 1;
  running = this;
}

OriginScope::~OriginScope() { running = nullptr; }

bool OriginScope::is_open() { return running != nullptr; }

ClaimsPtr OriginScope::made(Claim claim) const {
  if (tracking_.is_assignment) {
    claim.key = mixed(claim.key, call_.options_digest);  // which has the index
    claim.is_assignment = true;
    claim.may_be_alone = tracking_.may_be_alone;
  }
  return claimed(std::move(claim), claimed_dims_);
}

void OriginScope::read_sharded(size_t operand, Parts& parts) {
  const Use use = use_of(operand);
  const Label& own = as_label(call_.operands[operand].label);
  if (use == Use::kOverwritten && own.covers_memory) return;
  operands_ = mixed(operands_, own.digest);
  if (use != Use::kShape) parts.push_back(own.memory->claims);
  const at::Tensor& piece = call_.operands[operand].tensor();
  if (use == Use::kReplica && can_claim(piece)) {
    Claim claim = claim_of_replica(piece, tracking_.name, static_cast<int>(operand) + 1);
    claim.is_handed_out = is_handed_out(piece);
    parts.push_back(made(std::move(claim)));
  }
}

// Adds the claim that a plain operand is equal on all ranks. `values` are the operand's own, or
// those of a smaller result that was computed from it.
void OriginScope::read_plain(size_t operand, const at::Tensor& values, Parts& parts) {
  const Operand& x = call_.operands[operand];
  if (is_traced()) record_comparison(values, *tracking_.mesh, claimed_dims_, *tracking_.name);
  if (claimed_dims_ == 0 || !can_claim(values)) return;
  const bool is_own = values.is_same(x.tensor());
  const auto kind = is_parameter(x) ? Claim::kParameter : Claim::kOperand;
  Claim claim = claim_of(values, kind, tracking_.name, static_cast<int>(operand) + 1);
  if (!is_own) describe(claim, x.tensor());
  // Under autocast, a float32 activation may have been through half precision.
  const at::DeviceType device = values.device().type();
  if (kind == Claim::kOperand && values.scalar_type() == at::kFloat &&
      at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device)) {
    claim.values.tolerance = tolerance_of(at::autocast::get_autocast_dtype(device));
  }
  operands_ = mixed(operands_, claim.values.exact);
  const bool may_be_zero = is_zero(claim.values) && values.numel() > 0;
  const LatePtr late = claim.late;
  parts.push_back(made(std::move(claim)));
  // A new LoRA adapter's output is all zeros however its weights differ between ranks, and they
  // would then train apart. So for an operand of zeros, compare the parameters behind it too.
  if (!may_be_zero || x.label || !wants_grad(values) || values.is_leaf()) return;
  static const std::string* const behind = interned("what is behind an operand of zeros");
  for (const at::Tensor& parameter : parameters_behind(values)) {
    if (!can_claim(parameter) || (late && !is_read_on_device(parameter))) continue;
    Claim of_parameter = claim_of(parameter, Claim::kParameter, behind);
    if (late) of_parameter.late = if_zero(late, of_parameter.late);
    parts.push_back(made(std::move(of_parameter)));
  }
}

// Whether to fingerprint the result in place of this operand. Reading a large weight twice would
// double the time of a product with one row, as in decoding. If no operand is sharded and no
// gradient follows, the result shows any difference that matters.
bool OriginScope::can_wait(size_t operand) const {
  constexpr int64_t kLeastElements = int64_t{1} << 14;
  const auto needs_grad = [](const Operand& x) { return wants_grad(x.tensor()); };
  const at::Tensor& x = call_.operands[operand].tensor();
  return !tracking_.has_cut && (recording != 0 || !is_traced()) && use_of(operand) == Use::kRead &&
         !x.is_nested() && x.numel() >= kLeastElements && written_.empty() &&
         std::ranges::none_of(call_.operands, needs_grad);
}

void OriginScope::note_write(const Label& target) {
  if (running == nullptr) return;
  const auto& operands = running->call_.operands;
  const auto has_memory = [&](const Operand& x) {
    return x.label && as_label(x.label).memory == target.memory;
  };
  const auto is_known = [&](size_t i) { return has_memory(operands[i]); };
  if (std::ranges::any_of(running->written_, is_known)) return;
  const auto* found = std::ranges::find_if(operands, has_memory);
  if (found != operands.end()) running->written_.push_back(found - operands.begin());
}

void OriginScope::stamp(py::handle result) {
  if (!waiting_.empty()) {
    const bool is_whole = is_sharded(result) && is_replicated(as_label(label_in(result)).spec);
    Parts parts{origin_.lineage.claims};
    for (const size_t i : waiting_) {
      const at::Tensor& x = call_.operands[i].tensor();
      const at::Tensor& y = is_whole ? THPVariable_Unpack(result.ptr()) : x;
      // A compiled graph serves many lengths, so there only the width of the result counts.
      const int64_t size = recording != 0 && y.dim() > 0 ? y.size(-1) : y.numel();
      read_plain(i, y.is_floating_point() && size * 8 <= x.numel() ? y : x, parts);
    }
    origin_.lineage.claims = joined(parts);
  }
  const uint64_t digest = mixed(mixed(operands_, call_.options_digest), tracking_.name_digest);
  if (!written_.empty()) stamp_written(digest);
  const bool keeps = tracking_.keeps_values && call_.operands[0].label;
  stamp_new(result, keeps ? as_label(call_.operands[0].label).digest : digest);
}

// An operand that is returned keeps its origin, and a view of one shares its lineage.
void OriginScope::stamp_new(py::handle result, uint64_t digest) const {
  if (is_sequence(result.ptr())) {
    for (PyObject* item : items_of(result.ptr())) stamp_new(item, digest = mixed(digest, 0));
  }
  if (!is_sharded(result)) return;
  const py::object held = label_in(result);
  Label& own = as_label(held);
  bool is_view = false;
  for (const Operand& x : call_.operands) {
    if (x.object.is(result)) return;
    is_view = is_view || (x.label && as_label(x.label).memory == own.memory);
  }
  own.digest = digest;
  if (!is_view) *own.memory = origin_.lineage;
}

// A write adds a claim, and leaves the digest alone. So it counts for all views of the memory, a
// parameter keeps its digest through training, and overwriting a whole tensor clears its earlier
// claims.
void OriginScope::stamp_written(uint64_t digest) const {
  Fingerprint numbers = fingerprint_of({call_.numbers.data(), call_.numbers.size()});
  numbers.exact = mixed(numbers.exact, digest);
  Claim write = claim_of(numbers, Claim::kWrite, tracking_.name);
  describe(write, call_.operands[written_[0]].tensor());
  Lineage lineage = origin_.lineage;
  lineage.claims = joined({lineage.claims, made(std::move(write))});
  for (const size_t i : written_) {
    const Operand& x = call_.operands[i];
    if (x.label && use_of(i) != Use::kByValue) {
      *as_label(x.label).memory = lineage;  // which has its own, unless it is all overwritten
    } else if (!x.label && wants_grad(x.tensor())) {
      // Sharded values were written into a plain tensor, so its gradient will come back from plain
      // code and must be compared.
      Origin origin = origin_;
      origin.lineage = lineage;
      const at::Tensor base = x.tensor().is_view() ? at::Tensor(x.tensor()._base()) : x.tensor();
      if (!base.is_leaf()) watch_gradient(base, origin, origin.shared_dims(), tracking_.name);
    }
  }
}

// A user's own collectives, as within local_map, run with torch functions on.
Origin current_origin() {
  if (rules_are_on()) return {};
  return running != nullptr ? running->origin() : Origin{.digest = 1};
}

}  // namespace anyshard::dispatch
