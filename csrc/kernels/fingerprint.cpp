#include "kernels/fingerprint.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cmath>
#include <numbers>

#include "kernels/checksum.h"
#include "kernels/copy.h"
#include "kernels/dispatch.h"
#include "kernels/indices.h"
#include "layout/shape.h"

namespace anyshard {
namespace {

using cpu::Projection;
static_assert(Projection::kLanes == Fingerprint::kLanes);

// The lanes and the sum of squares of several blocks, in units of 2 to the `exponent`.
struct Projections {
  std::array<double, Projection::kLanes> lanes{};
  double squares = 0;
  int exponent = 0;
  uint64_t specials = 0;

  template <class Part>
  void add(const Part& part, double weight, size_t turn) {
    if (part.squares == 0) return;
    if (squares == 0) exponent = part.exponent;
    double scale = 1;
    if (part.exponent > exponent) {
      const double shrink = std::ldexp(1.0, exponent - part.exponent);
      for (double& lane : lanes) lane *= shrink;
      squares *= shrink * shrink;
      exponent = part.exponent;
    } else if (part.exponent < exponent) {
      scale = std::ldexp(1.0, part.exponent - exponent);
    }
    for (size_t i = 0; i < lanes.size(); ++i) {
      lanes[(i + turn) % lanes.size()] += part.lanes[i] * scale * weight;
    }
    squares += part.squares * scale * scale;
  }
};

// Element (i, j) of a matrix goes to lane i + j, and is weighed by weight_along(0, i) times
// weight_along(1, j). So the matrix can be read by rows or by columns, as it lies in memory.
double weight_of_block(int64_t dim, int64_t block) {
  return block == 0 ? 1 : Projection::weight((2 * Projection::kBlock) + (2 * block) + dim);
}

double weight_along(int64_t dim, int64_t index) {
  return Projection::weight((dim * Projection::kBlock) + (index % Projection::kBlock)) *
         weight_of_block(dim, index / Projection::kBlock);
}

// A matrix whose elements are consecutive along `dim`.
struct Lines {
  const at::Tensor& x;
  int64_t dim, count, length, stride;

  [[nodiscard]] int64_t blocks_in_line() const { return ceil_div(length, Projection::kBlock); }

  [[nodiscard]] Projections of_blocks(int64_t begin, int64_t end) const {
    const auto* data = static_cast<const std::byte*>(x.const_data_ptr());
    Projections total;
    for (int64_t each = begin; each < end; ++each) {
      const auto [line, block] = std::div(each, blocks_in_line());
      const int64_t first = block * Projection::kBlock;
      const Projection part = vector_kernels().project(
          x.scalar_type(), data + (((line * stride) + first) * x.element_size()),
          std::min(Projection::kBlock, length - first), dim);
      total.add(part, weight_of_block(dim, block) * weight_along(1 - dim, line), line);
      if (part.specials != 0) total.specials += mixed(each, part.specials);
    }
    return total;
  }

  // The tasks have a fixed size, so the number of threads does not change the rounding.
  [[nodiscard]] Projections projected() const {
    constexpr int64_t kTask = 256;
    const int64_t blocks = count * blocks_in_line();
    if (blocks <= kTask) return of_blocks(0, blocks);
    std::vector<Projections> parts(ceil_div(blocks, kTask));
    at::parallel_for(0, std::ssize(parts), 1, [&](int64_t task, int64_t end) {
      for (; task < end; ++task) {
        parts[task] = of_blocks(task * kTask, std::min(blocks, (task + 1) * kTask));
      }
    });
    Projections total;
    for (const Projections& part : parts) {
      total.add(part, 1, 0);
      total.specials += part.specials;
    }
    return total;
  }
};

Projections projections_of(const at::Tensor& x) {
  // To transpose a large weight, as in `x @ weight.T`, would take many times as long as to read it.
  constexpr int64_t kLeastLine = 256;
  const bool is_large_matrix = x.dim() == 2 && std::min(x.size(0), x.size(1)) >= kLeastLine;
  if (is_large_matrix && x.stride(0) == 1) {
    const Projections by_columns = Lines{x, 0, x.size(1), x.size(0), x.stride(1)}.projected();
    if (by_columns.specials == 0) return by_columns;  // their hash goes by rows
  }
  const at::Tensor dense = is_large_matrix && x.stride(1) == 1 ? x : x.contiguous();
  if (!is_large_matrix) return Lines{dense, 1, 1, x.numel(), 0}.projected();
  return Lines{dense, 1, x.size(0), x.size(1), dense.stride(0)}.projected();
}

bool is_projected(at::ScalarType dtype) { return tolerance_of(dtype) > 0; }

Fingerprint of_dense(const at::Tensor& x, uint64_t seed) {
  Fingerprint result{.exact = seed, .tolerance = tolerance_of(x.scalar_type())};
  if (x.numel() == 0) return result;
  if (!is_projected(x.scalar_type())) {
    result.exact = x.is_contiguous() ? checksum(x.const_data_ptr(), x.nbytes(), seed)
                                     : checksum_of(x.contiguous(), seed);
    return result;
  }
  const Projections total = projections_of(x);
  result.exact = mixed(seed, total.specials + (total.squares == 0 ? 1 : 0));
  if (total.squares == 0) return result;
  const double norm = std::sqrt(total.squares);
  for (size_t i = 0; i < total.lanes.size(); ++i) result.lanes[i] = total.lanes[i] / norm;
  result.lanes.back() = std::log(norm) + (total.exponent * std::numbers::ln2);
  return result;
}

uint64_t seed_of(const at::Tensor& x) {
  return checksum(x.sizes().data(), x.dim() * sizeof(int64_t),
                  static_cast<uint64_t>(x.scalar_type()));
}

}  // namespace

at::Tensor without_repeats(at::Tensor x) {
  constexpr int64_t kMostRepeated = int64_t{1} << 20;
  if (x.numel() <= kMostRepeated) return x;
  for (int64_t d = 0; d < x.dim(); ++d) {
    if (x.stride(d) == 0) x = x.narrow(d, 0, 1);
  }
  return x;
}

Fingerprint outline_of(const at::Tensor& x) {
  return {.exact = seed_of(x), .tolerance = tolerance_of(c10::toRealValueType(x.scalar_type()))};
}

double distance(const Fingerprint::Lanes& a, const Fingerprint::Lanes& b) {
  double squares = 0;
  for (size_t i = 0; i < a.size(); ++i) squares += (a[i] - b[i]) * (a[i] - b[i]);
  return std::sqrt(squares);
}

// Half precision may be off by a unit in each element's last place. The wider types are rounded
// after every step of a long computation, so they get room for about a thousand of theirs, or more.
double tolerance_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kDouble:
      return 1e-9;
    case at::kFloat:
      return 1e-4;
    case at::kHalf:
      return 0x1p-9;
    case at::kBFloat16:
      return 0x1p-6;
    default:
      return 0;
  }
}

bool has_values(const at::Tensor& x) {
  if (x.is_meta() || x.is_nested() || x.key_set().has(c10::DispatchKey::Python) ||
      x.key_set().has_any(c10::functorch_transforms_ks)) {
    return false;
  }
  return x.layout() != at::kStrided || x.has_storage();
}

Fingerprint fingerprint_of(const at::Tensor& x) {
  const uint64_t seed = seed_of(x);
  const bool is_simple = x.is_cpu() && x.layout() == at::kStrided && !x.is_complex() &&
                         !x.is_quantized() && !x.is_neg() && !x._is_zerotensor();
  if (is_simple && x.is_contiguous()) return of_dense(x, seed);
  // What follows is no part of the user's program, so autograd and modes must not see it.
  const at::NoGradGuard no_history;
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
  if (x.is_quantized()) return fingerprint_of(x.dequantize());
  if (x.is_mkldnn()) return fingerprint_of(x.to_dense());
  if (x.layout() != at::kStrided) {
    const at::Tensor sparse = (x.is_sparse() ? x : x.to_sparse()).coalesce();
    Fingerprint result = fingerprint_of(sparse._values());
    result.exact = checksum_of(sparse._indices(), mixed(seed, result.exact));
    return result;
  }
  const at::Tensor values = materialized(without_repeats(x)).cpu();
  return of_dense(values.is_complex() ? at::view_as_real(values) : values, seed);
}

Fingerprint fingerprint_of(std::span<const double> numbers) {
  // A number may have been computed in float32, and read with item().
  Fingerprint result{.tolerance = 1e-5};
  for (size_t i = 0; i < numbers.size(); ++i) {
    const double number = numbers[i];
    if (std::isfinite(number) && number != 0) {
      result.lanes[i % result.lanes.size()] += std::log(std::abs(number));
      result.exact = mixed(result.exact, number > 0 ? 1 : 2);
    } else {
      result.exact =
          mixed(result.exact, std::isnan(number) ? 3 : std::bit_cast<uint64_t>(number + 0));
    }
  }
  return result;
}

}  // namespace anyshard
