// The log-softmax of a sharded vocabulary at chosen classes: one collective, and none in backward.
#pragma once

#include <c10/util/FunctionRef.h>

#include "autograd/link.h"
#include "kernels/loss_rows.h"

namespace anyshard {

// What is wanted of each row of logits. kernels/loss_rows.h explains the fields.
struct RowQuery {
  static constexpr const char* kSchema =
      "Tensor index, Tensor? class_weight, SymInt start, float softcap, float scale, bool entropy, "
      "bool skip_ignored";
  static constexpr size_t kValues = 7;
  static RowQuery of_operator(const Values& arguments, size_t first);

  at::Tensor index;
  at::Tensor class_weight;
  c10::SymInt start;
  RowOptions settings;  // but for its start, which may be a symbol

  [[nodiscard]] RowOptions options() const;
  [[nodiscard]] Values after(Values arguments) const;
  // A copy with other tensors. Autograd saves the tensors separately, so that it can check their
  // versions and free them.
  [[nodiscard]] RowQuery with(at::Tensor new_index, at::Tensor new_class_weight) const;
};

// The same on all ranks. The first four are differentiable, and what was not asked for is zero.
struct LogProbs {
  static constexpr const char* kSchema = "Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor";
  static constexpr size_t kValues = 7;
  static LogProbs of(std::span<const at::Tensor> all);

  at::Tensor picked;    // (rows, picks): log p at each index, and 0 where it is negative
  at::Tensor lse;       // (rows,)
  at::Tensor entropy;   // (rows,)
  at::Tensor weighted;  // (rows,): the sum of class_weight * log p over all classes
  // The two terms of lse. They stay apart because near 1e4 their sum, rounded to float32, would be
  // off by 1e-3.
  at::Tensor max;
  at::Tensor log_sum;
  at::Tensor weight_sum;

  [[nodiscard]] Tensors all() const {
    return {picked, lse, entropy, weighted, max, log_sum, weight_sum};
  }
  [[nodiscard]] Tensors differentiable() const { return {picked, lse, entropy, weighted}; }
  // All that the first derivative needs.
  [[nodiscard]] Tensors kept() const { return {entropy, max, log_sum, weight_sum}; }
};

LogProbs log_probs(const Link& link, const at::Tensor& logits, const RowQuery& rows);

// Below autograd, for a caller that records a node of its own. `needs_grad` goes to the other ranks
// in the header, and comes back as whether any rank needs a gradient. Gives all the ranks' stats,
// stacked.
at::Tensor gather_stats(const GroupPtr& group, Call meeting,
                        c10::function_ref<at::Tensor()> own_stats, bool& needs_grad);

// Calls gather_stats for the loss, and combines the ranks' statistics.
LogProbs exchange_stats(const GroupPtr& group, Call meeting, const at::Tensor& logits,
                        const RowQuery& rows, bool& needs_grad);

// The gradient of the logits, from those of the differentiable results. It communicates nothing.
at::Tensor logits_gradient(const at::Tensor& logits, const RowQuery& rows, const Tensors& kept,
                           const Tensors& grads, bool in_place);

// Checks that `index` is in range, and returns it. If it is not, every rank of `group` gets the
// error.
at::Tensor checked_index(const GroupPtr& group, const at::Tensor& index, const c10::SymInt& length,
                         const std::optional<c10::SymInt>& ignored, const std::string& what,
                         const std::string& range);

void define_loss_operators();

}  // namespace anyshard
