#include "comm/handshake/claims.h"

#include "comm/handshake/agreement.h"
#include "comm/handshake/pace.h"
#include "kernels/checksum.h"
#include "kernels/device_fingerprint.h"
#include "kernels/tracers.h"
#include "layout/errors.h"
#include "layout/wording.h"

namespace anyshard {

bool can_claim(const at::Tensor& x) {
  return has_values(x) && !is_traced() && (x.is_cpu() || !is_capturing(x.device()));
}

Claim claim_of(const Fingerprint& values, Claim::Kind kind, const std::string* operation) {
  return {.kind = kind,
          .key = checksum(operation->data(), operation->size(), kind),
          .values = values,
          .operation = operation};
}

Claim claim_of(const at::Tensor& x, Claim::Kind kind, const std::string* operation, int operand,
               LatePtr known) {
  // Whether a tensor is a parameter must not change its claim's key: one rank may pass a parameter
  // where another passes the same values as a plain tensor.
  const bool lasts = kind == Claim::kParameter;
  const bool is_late = is_read_on_device(x) && !checks_every_call();
  Claim claim = claim_of(is_late ? outline_of(x) : fingerprint_of(x),
                         lasts ? Claim::kOperand : kind, operation);
  if (is_late) claim.late = known ? std::move(known) : std::make_shared<LateValues>(x);
  claim.kind = kind;
  claim.is_of_values = kind != Claim::kReplica;
  claim.key = mixed(claim.key, operand);
  claim.operand = operand;
  describe(claim, x);
  if (lasts) claim.subject = mixed(reinterpret_cast<uintptr_t>(claim.data), claim.values.exact);
  return claim;
}

void describe(Claim& claim, const at::Tensor& x) {
  if (x.layout() != at::kStrided || !has_values(x)) return;
  claim.shape.assign(x.sizes().begin(), x.sizes().end());
  claim.data = x._is_zerotensor() ? nullptr : x.const_data_ptr();
}

std::string subject_text(const Claim& claim) {
  const std::string& operation = *claim.operation;
  const Ints shape(claim.shape.data(), claim.shape.size());
  const auto tensor = [&](const char* kind) {
    const std::string name = claim.data != nullptr ? name_of_tensor(claim.data, shape) : "";
    return text(claim.operand > 0 ? text("operand ", claim.operand, " of ") : "", operation, ", ",
                name.empty() ? kind : name, " of shape ", tuple_text(shape), ",");
  };
  switch (claim.kind) {
    case Claim::kOperand:
      return tensor("a plain tensor");
    case Claim::kParameter:
      return tensor("a parameter");
    case Claim::kReplica:
      return tensor("a replicated ShardedTensor");
    case Claim::kGradient:
      return text("the gradient of shape ", tuple_text(shape), " that came back to ", operation);
    case Claim::kNumbers:
      return text("a number that was given to ", operation);
    case Claim::kWrite: {
      const std::string name = claim.data != nullptr ? name_of_tensor(claim.data, shape) : "";
      return text("a write by ", operation, " to ", name.empty() ? "a ShardedTensor" : name);
    }
    case Claim::kShared:
      return text("a tensor of shape ", tuple_text(shape), " that was given to ", operation);
    case Claim::kDigest:
      return text("the tensor that was given to ", operation);
    default:
      return text("one of many operands, numbers and writes, from a call of ", operation, " on,");
  }
}

std::string advice_for(Claim::Kind kind) {
  switch (kind) {
    case Claim::kParameter:
      return "Likely causes are parameters that are added after sharding with the ranks seeded "
             "apart, a model that was never broadcast, ranks that trained on different batches, "
             "and a scheduler, load_state_dict or reset_parameters on one rank only. "
             "shard_module(module, mesh, {}) gives all ranks the first one's values.";
    case Claim::kGradient:
      return "A result that all ranks hold needs the same gradient on each. Likely causes are a "
             "plain layer after it, such as a new head, that was made with the ranks seeded apart, "
             "and labels or a loss of each rank's own. shard_module(head, mesh, {}) gives all "
             "ranks the first one's values. To add up the ranks' own losses, pass grad=\"sum\".";
    case Claim::kShared:
      return "It needs the same indices, targets and class weights on every rank. Is the group a "
             "data-parallel one, where each rank has a batch of its own?";
    case Claim::kReplica:
      return "It was written through to_local(), which changes only one rank's copy. Write to the "
             "ShardedTensor itself, on every rank.";
    case Claim::kNumbers:
    case Claim::kWrite:
      return text(
          "Every rank must make the same writes, with the same numbers. Likely causes are a "
          "learning rate scheduler or an optimizer that was stepped, or a load_state_dict or an "
          "initialiser that was called, on one rank only. To change one rank's piece, write to "
          "to_local(). ",
          kReadTogether);
    case Claim::kDigest:
      return text("The ranks ran different operations, or gave one different integers. ",
                  kReadTogether);
    default:
      return "A plain tensor must be the same on every rank. Likely causes are a DataLoader that "
             "shuffles, dropout or parameters that are added after sharding with the ranks seeded "
             "apart, and a buffer that one rank has updated. Seed the ranks alike, take the first "
             "rank's values with "
             "distribute, or give each rank's own tokens to from_local with a Shard.";
  }
}

}  // namespace anyshard
