#include "kernels/scans.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/repeat_interleave.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>

#include <limits>

#include "layout/shape.h"

namespace anyshard {
namespace {

constexpr double kLogOfZero = -std::numeric_limits<double>::infinity();

bool is_inexact(const at::Tensor& x) { return x.is_floating_point() || x.is_complex(); }

Scan running_product(const at::Tensor& piece, int64_t dim) {
  const at::Tensor exponents = piece.detach().abs().log2().nan_to_num(0, 0, 0).cumsum(dim).round();
  const at::Tensor before = at::cat({at::zeros_like(exponents.sum(dim, true)), exponents}, dim);
  return {times_power_of_two(piece, -before.diff(1, dim)).cumprod(dim), exponents};
}

// Torch's derivative is NaN where a row starts with -inf, as a piece may where its row does not.
at::Tensor running_logsumexp(const at::Tensor& piece, int64_t dim) {
  if (!piece.is_floating_point()) return piece.logcumsumexp(dim);
  const double lowest = piece.scalar_type() == at::kDouble ? std::numeric_limits<double>::lowest()
                                                           : std::numeric_limits<float>::lowest();
  const at::Tensor is_nothing = (piece != kLogOfZero).cumsum(dim) == 0;
  return piece.masked_fill(is_nothing, lowest)
      .logcumsumexp(dim)
      .masked_fill(is_nothing, kLogOfZero);
}

Scan chosen(const at::Tensor& takes_first, const Scan& first, const Scan& second) {
  Scan result;
  for (size_t i = 0; i < first.size(); ++i) {
    result.push_back(at::where(takes_first, first[i], second[i]));
  }
  return result;
}

// `a` joined with `b` wherever `counts`. Elsewhere `b` may be anything finite. A sum overwrites
// `a`.
Scan join_scans(ScanOp op, const Scan& a, const Scan& b, const at::Tensor& counts) {
  if (op == ScanOp::Sum) return {a[0].add_(b[0].masked_fill(~counts, 0))};
  if (op == ScanOp::Prod) {
    Scan result{a[0] * b[0].masked_fill(~counts, 1)};
    if (a.size() > 1) result.push_back(a[1] + b[1].masked_fill(~counts, 0));
    return result;
  }
  if (op == ScanOp::LogSumExp) {  // the derivative of logaddexp is NaN where both are -inf
    const at::Tensor is_nothing = (a[0] == kLogOfZero) & (b[0] == kLogOfZero);
    const at::Tensor sum = a[0].masked_fill(is_nothing, 0).logaddexp(b[0]);
    return chosen(counts, {sum.masked_fill(is_nothing, kLogOfZero)}, a);
  }
  // As in torch, NaN wins, and of equal values the later one.
  const at::Tensor beats =
      (op == ScanOp::Max ? b[0] > a[0] : b[0] < a[0]) | (b[0].isnan() & ~a[0].isnan());
  const at::Tensor ties = (b[0] == a[0]) | (b[0].isnan() & a[0].isnan());
  return chosen(counts & (beats | (ties & (b[1] > a[1]))), b, a);
}

}  // namespace

at::Tensor times_power_of_two(const at::Tensor& x, const at::Tensor& exponents) {
  constexpr int kMost = 2046;  // twice the greatest exponent of a float64, so each half is finite
  const at::Tensor limited = exponents.clamp(-kMost, kMost);
  const at::Tensor half = (limited / 2).floor();
  return x * half.exp2() * (limited - half).exp2();
}

Scan scan_piece(ScanOp op, const at::Tensor& piece, int64_t dim,
                const std::optional<at::Tensor>& indices, int64_t headroom) {
  if (op == ScanOp::Sum) {
    if (is_inexact(piece)) return {(piece / headroom).cumsum_(dim)};
    return {piece.cumsum(dim, piece.scalar_type())};
  }
  if (op == ScanOp::Prod) {
    if (is_inexact(piece)) return running_product(piece, dim);
    return {piece.cumprod(dim, piece.scalar_type())};
  }
  if (op == ScanOp::LogSumExp) return {running_logsumexp(piece, dim)};
  // Through `gather`, since torch's own derivative leaves an empty piece out of the graph.
  const at::Tensor values = piece.detach();
  const at::Tensor where = std::get<1>(op == ScanOp::Max ? values.cummax(dim) : values.cummin(dim));
  return {piece.gather(dim, where), indices.value().index({where})};
}

Scan finish_scan(ScanOp op, const Scan& own, const Scan& ends, int64_t dim,
                 const std::vector<at::Tensor>& latest, const at::Tensor& lengths,
                 int64_t headroom) {
  const at::Device device = own[0].device();
  Shape along(own[0].dim() - dim, 1);
  along[0] = -1;
  Scan carry;  // for each of this rank's segments, all that came before it on other ranks
  at::Tensor has_carry;
  for (const at::Tensor& each : latest) {
    const at::Tensor segment = each.to(device);
    const at::Tensor has = (segment >= 0).view(along);
    Scan theirs;
    for (const at::Tensor& x : ends) {
      theirs.push_back(x.index_select(dim, segment.clamp_min(0)).masked_fill(~has, 0));
    }
    for (at::Tensor& x : carry) x = x.clone();
    carry = carry.empty() ? theirs : chosen(has_carry, join_scans(op, carry, theirs, has), theirs);
    has_carry = has_carry.defined() ? has_carry | has : has;
  }
  if (lengths.numel() != 1) {
    const at::Tensor spread = at::repeat_interleave(lengths).to(device);
    for (at::Tensor& x : carry) x = x.index_select(dim, spread);
    has_carry = has_carry.index_select(0, spread);
  }
  Scan result = join_scans(op, own, carry, has_carry);
  if (op == ScanOp::Sum && is_inexact(result[0])) return {result[0].mul_(headroom)};
  if (op == ScanOp::Prod && result.size() > 1) return {times_power_of_two(result[0], result[1])};
  return result;
}

}  // namespace anyshard
