#include "kernels/keyed_draws.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include "kernels/dispatch.h"
#include "kernels/keyed_draw.h"
#include "kernels/output.h"

namespace anyshard {
namespace {

KeyedDraw::Kind kind_of(at::ScalarType dtype) {
  constexpr std::array kDtypes{at::kBool, at::kFloat, at::kDouble, at::kLong};
  const auto* found = std::ranges::find(kDtypes, dtype);
  TORCH_CHECK(found != kDtypes.end(), "there are no keyed draws of ", dtype);
  return static_cast<KeyedDraw::Kind>(found - kDtypes.begin());
}

at::Tensor keyed_draws_aten(const at::Tensor& key, const at::Tensor& indices, at::ScalarType dtype,
                            int64_t threshold) {
  const auto top = [](const at::Tensor& x, int bits) {
    return x.bitwise_right_shift(64 - bits).bitwise_and_(INT64_MAX >> (63 - bits));
  };
  at::Tensor z = key.reshape({}) + indices * static_cast<int64_t>(KeyedDraw::kStep);
  z = (z ^ top(z, 34)).mul_(static_cast<int64_t>(KeyedDraw::kFirstFactor));
  z = (z ^ top(z, 37)).mul_(static_cast<int64_t>(KeyedDraw::kSecondFactor));
  z = z ^ top(z, 33);
  if (dtype == at::kBool) return top(z, 53) < threshold;
  if (dtype == at::kLong) return top(z, 63);
  const int bits = dtype == at::kFloat ? 24 : 53;
  return top(z, bits).bitwise_or_(1).to(dtype).mul_(std::ldexp(1, -bits));
}

// `draw` is a copy, so that the compiler knows that no result overwrites it.
template <KeyedDraw::Kind kKind>
void draw_range(KeyedDraw draw, int64_t item, int64_t end) {
  const int64_t key = *draw.key;
  draw.key = &key;
  draw.kind = kKind;
  for (int64_t row = item / draw.width; row * draw.width < end; ++row) {
    const int64_t first = row * draw.width;
    const int64_t last = std::min(draw.width, end - first);
    for (int64_t column = std::max<int64_t>(item - first, 0); column < last; ++column) {
      draw(row, column);
    }
  }
}

}  // namespace

at::Tensor keyed_draws(const at::Tensor& key, const at::Tensor& rows, const at::Tensor& columns,
                       at::ScalarType dtype, double chance) {
  TORCH_CHECK(chance >= 0 && chance <= 1,
              "bernoulli_ expects p to be in [0, 1], but got p=", chance);
  TORCH_CHECK(key.numel() == 1 && columns.dim() == 1 && rows.device() == key.device() &&
                  columns.device() == key.device(),
              "keyed draws need one key and a vector of columns, on the device of the rows");
  const KeyedDraw::Kind kind = kind_of(dtype);
  const auto threshold = static_cast<int64_t>(std::ldexp(chance, 53));
  const DeviceKernels* device = device_kernels(key);
  if (device == nullptr && !has_cpu_kernels(key)) {
    return keyed_draws_aten(key, rows.unsqueeze(-1) + columns, dtype, threshold).contiguous();
  }
  std::vector<int64_t> shape = rows.sizes().vec();
  shape.push_back(columns.numel());
  at::Tensor result = new_output(shape, dtype, key.device());
  if (result.numel() == 0) return result;
  const std::array dense{rows.contiguous(), columns.contiguous()};
  const KeyedDraw draw{key.const_data_ptr<int64_t>(),
                       dense[0].const_data_ptr<int64_t>(),
                       dense[1].const_data_ptr<int64_t>(),
                       columns.numel(),
                       kind,
                       threshold,
                       result.mutable_data_ptr()};
  if (device != nullptr) {
    device->keyed_draws(result, draw);
    return result;
  }
  constexpr std::array kLoops{draw_range<KeyedDraw::kBool>, draw_range<KeyedDraw::kFloat>,
                              draw_range<KeyedDraw::kDouble>, draw_range<KeyedDraw::kBits>};
  at::parallel_for(0, result.numel(), kParallelGrain,
                   [&](int64_t item, int64_t end) { kLoops.at(kind)(draw, item, end); });
  return result;
}

}  // namespace anyshard
