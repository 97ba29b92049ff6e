#include "kernels/device_fingerprint.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cmath>

#include "kernels/checksum.h"
#include "kernels/copy.h"
#include "kernels/dispatch.h"
#include "kernels/fingerprint_rows.h"
#include "layout/shape.h"

namespace anyshard {
namespace {

static_assert(sizeof(FingerprintRow) == FingerprintRow::kWords * sizeof(int64_t));
static_assert(FingerprintRow::kLanes == Fingerprint::kLanes);

double least_special(at::ScalarType dtype) {
  double greatest = 0;
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, dtype, "fingerprint", [&] {
    greatest = static_cast<double>(std::numeric_limits<scalar_t>::max());
  });
  return std::min(std::exp2(std::ilogb(greatest)), FingerprintRow::kLeastSpecial);
}

// The partial sums of a fingerprint for the vector `x`, which starts at element `first` of the
// tensor. `first` is a multiple of the number of lanes.
at::Tensor fingerprint_row_aten(const at::Tensor& x, int64_t first) {
  constexpr auto kOddNumber = static_cast<int64_t>(FingerprintRow::kOdd);
  const auto longs = x.options().dtype(at::kLong);
  const at::Tensor bits = at::arange(first + 1, first + 1 + x.numel(), longs).mul_(kOddNumber);
  bits.bitwise_xor_(bits.bitwise_right_shift(32)).mul_(kOddNumber);
  const auto hashed = [&](const at::Tensor& y) { return (y * bits.bitwise_or(1)).sum(0, true); };
  if (!x.is_floating_point()) {
    return at::constant_pad_nd(hashed(x), {FingerprintRow::kWords - 1, 0});
  }
  const double least = least_special(x.scalar_type());
  const at::Tensor wide = x.to(at::kDouble);
  const at::Tensor kinds = wide.clamp(-least, least).div_(least).nan_to_num_(2).to(at::kLong);
  const at::Tensor ordinary = wide.masked_fill(kinds.to(at::kBool), 0);
  const at::Tensor weights = bits.to(at::kDouble).mul_(0x1p-63);
  const at::Tensor terms = at::constant_pad_nd(weights.add_(weights.sign(), 0.5).mul_(ordinary),
                                               {0, -x.numel() & (FingerprintRow::kLanes - 1)});
  return at::cat({terms.view({-1, FingerprintRow::kLanes}).sum(0).view(at::kLong),
                  ordinary.dot(ordinary).view(1).view(at::kLong),
                  hashed(kinds.mul_(wide.isinf().mul(2).add_(1)))});
}

// `x` as the kernel reads it: floats that are compared with a tolerance stay floats, and all other
// dtypes are viewed as integers.
at::Tensor as_read(const at::Tensor& x) {
  at::Tensor flat = materialized(without_repeats(x)).contiguous();
  if (flat.is_complex()) flat = at::view_as_real(flat);
  flat = flat.as_strided({flat.numel()}, {1});
  if (tolerance_of(flat.scalar_type()) > 0) return flat;
  constexpr std::array integers{at::kChar, at::kShort, at::kInt, at::kLong};
  return flat.view(integers.at(std::countr_zero(flat.itemsize())));
}

}  // namespace

bool is_read_on_device(const at::Tensor& x) {
  return !x.is_cpu() && x.layout() == at::kStrided && !x.is_quantized() && x.numel() > 0;
}

at::Tensor fingerprint_rows(const at::Tensor& x) {
  // What follows is no part of the user's program, so autograd and modes must not see it.
  const at::NoGradGuard no_history;
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks | c10::autocast_dispatch_keyset);
  const at::Tensor flat = as_read(x);
  if (const DeviceKernels* device = device_kernels(flat)) {
    constexpr int64_t kLeastShare = 8192, kMostRows = 1024;
    const int64_t count = std::min(ceil_div(flat.numel(), kLeastShare), kMostRows);
    at::Tensor rows = flat.new_empty({count, FingerprintRow::kWords}, at::kLong);
    device->fingerprint_rows(flat, flat.is_floating_point() ? least_special(flat.scalar_type()) : 0,
                             rows);
    return rows;
  }
  constexpr int64_t kMostAtOnce = int64_t{1} << 21;  // which bounds the temporary tensors
  std::vector<at::Tensor> rows;
  for (int64_t first = 0; first < flat.numel(); first += kMostAtOnce) {
    rows.push_back(fingerprint_row_aten(flat.slice(0, first, first + kMostAtOnce), first));
  }
  return rows.size() == 1 ? rows[0].unsqueeze(0) : at::stack(rows);
}

Fingerprint fingerprint_from(const at::Tensor& rows, Fingerprint outline) {
  FingerprintRow total{};
  for (int64_t i = 0; i < rows.size(0); ++i) {
    FingerprintRow row{};
    std::memcpy(&row, rows.const_data_ptr<int64_t>() + (i * FingerprintRow::kWords), sizeof(row));
    std::ranges::transform(total.lanes, row.lanes, total.lanes.begin(), std::plus());
    total.squares += row.squares;
    total.hash += row.hash;
  }
  outline.exact = mixed(mixed(outline.exact, total.hash), total.squares == 0 ? 1 : 0);
  if (total.squares == 0) return outline;
  const double norm = std::sqrt(total.squares);
  for (size_t i = 0; i < total.lanes.size(); ++i) outline.lanes[i] = total.lanes[i] / norm;
  outline.lanes.back() = std::log(norm);
  return outline;
}

}  // namespace anyshard
