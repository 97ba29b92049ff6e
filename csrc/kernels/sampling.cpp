#include "kernels/sampling.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/searchsorted.h>

#include <limits>

#include "layout/shape.h"

namespace anyshard {
namespace {

// A random number for each class would take most of the time. So a draw first picks a block of this
// many classes by their sum, and then looks only into that block.
constexpr int64_t kClassesPerBlock = 256;
using Float64 = std::numeric_limits<double>;

Shape with_last(const at::Tensor& x, int64_t length) {
  Shape shape = x.sizes().vec();
  shape.back() = length;
  return shape;
}

// Waits are kept as logarithms, since that of a tiny weight would overflow.
at::Tensor log_waits(const at::Tensor& weights) {
  const at::Tensor noise = at::empty(weights.sizes(), weights.options()).exponential_();
  return noise.clamp_min_(Float64::min()).log_().sub_(weights.log());
}

// `count` indices along the last dimension, drawn with replacement. A row of zeros gives its first.
at::Tensor draw_indices(const at::Tensor& weights, int64_t count) {
  const at::Tensor running = weights.cumsum(-1);
  const at::Tensor marks = 1 - running.new_empty(with_last(running, count)).uniform_();
  const at::Tensor shares = (running / running.narrow(-1, -1, 1)).nan_to_num_(1, 1, 1);
  return at::searchsorted(shares, marks).clamp_max_(weights.size(-1) - 1);
}

at::Tensor block_sums(const at::Tensor& weights, int64_t block) {
  const int64_t blocks = weights.size(-1) / block;
  const int64_t rest = weights.size(-1) % block;
  const auto wide = at::promote_types(weights.scalar_type(), at::kFloat);
  at::Tensor sums =
      weights.narrow(-1, 0, blocks * block).unflatten(-1, {blocks, block}).sum(-1, false, wide);
  if (rest > 0) sums = at::cat({sums, weights.narrow(-1, -rest, rest).sum(-1, true, wide)}, -1);
  return sums.to(at::kDouble);
}

std::tuple<at::Tensor, at::Tensor> shortest(const at::Tensor& waits, int64_t count) {
  return waits.topk(std::min(count, waits.size(-1)), -1, false);
}

}  // namespace

at::Tensor sample_candidates(const at::Tensor& weights, const at::Tensor& classes, int64_t count,
                             bool replacement) {
  at::Tensor row = weights.new_full(with_last(weights, 1 + (2 * count)), Float64::infinity(),
                                    weights.options().dtype(at::kDouble));
  row.select(-1, 0).zero_();
  const int64_t width = weights.size(-1);
  if (width == 0) return row;
  const int64_t block = count * kClassesPerBlock < width ? kClassesPerBlock : 1;
  const at::Tensor sums = block_sums(weights, block);
  const at::Tensor total = sums.sum(-1, true);
  at::Tensor waits;
  at::Tensor blocks;
  if (replacement) {  // each sample's wait stands for all of this rank's weight
    waits = log_waits(total.expand(with_last(total, count)));
    blocks = draw_indices(sums, count);
  } else {  // the classes with the shortest waits lie in the blocks with the shortest waits
    std::tie(waits, blocks) = shortest(log_waits(sums), count);
  }
  const at::Tensor members = (blocks.unsqueeze(-1) * block) + at::arange(block, blocks.options());
  const at::Tensor is_past_end = members >= width;
  const at::Tensor inside = weights.gather(-1, members.flatten(-2).clamp_max(width - 1))
                                .view(members.sizes())
                                .to(at::kDouble)
                                .masked_fill(is_past_end, 0);
  at::Tensor picks;
  if (replacement) {
    picks = members.gather(-1, draw_indices(inside, 1)).squeeze(-1);
  } else {
    // A block's wait is that of its first class. Each other class waits a new exponential time
    // more, and one with no weight comes last.
    const at::Tensor own = log_waits(inside);
    const at::Tensor further = own + (own.amin(-1, true) - own).expm1_().neg_().log_();
    const at::Tensor each = further.logaddexp(waits.unsqueeze(-1))
                                .nan_to_num(Float64::max(), Float64::max())
                                .masked_fill(is_past_end, Float64::infinity());
    std::tie(waits, picks) = shortest(each.flatten(-2), count);
    picks = members.flatten(-2).gather(-1, picks);
  }
  row.narrow(-1, 0, 1).copy_(total.masked_fill(weights.amin(-1, true) < 0, Float64::quiet_NaN()));
  row.narrow(-1, 1, waits.size(-1)).copy_(waits);
  row.narrow(-1, 1 + count, waits.size(-1)).copy_(classes.index({picks}));
  return row;
}

at::Tensor merge_candidates(const at::Tensor& stacked, bool replacement) {
  const int64_t count = stacked.size(-1) / 2;
  const at::Tensor total = stacked.narrow(-1, 0, 1).sum(0);
  const at::Tensor waits = stacked.narrow(-1, 1, count);
  const at::Tensor picks = stacked.narrow(-1, 1 + count, count);
  if (replacement) {
    const auto [least, rank] = waits.min(0);
    return at::cat({total, least, picks.gather(0, rank.unsqueeze(0)).squeeze(0)}, -1);
  }
  const auto [least, where] = shortest(waits.movedim(0, -2).flatten(-2), count);
  return at::cat({total, least, picks.movedim(0, -2).flatten(-2).gather(-1, where)}, -1);
}

}  // namespace anyshard
