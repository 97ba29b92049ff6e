// Random packed weights of every code, with inputs for them.
#pragma once

#include <ATen/ATen.h>

#include "kernels/packed.h"

namespace anyshard {

// Each has 19 rows, in groups of 64. The dtypes and the use of zeros go round.
inline std::vector<std::pair<Packed, at::Tensor>> packed_cases(at::IntArrayRef widths,
                                                               at::IntArrayRef counts) {
  constexpr std::array kDtypes{at::kFloat, at::kBFloat16, at::kHalf};
  std::vector<std::pair<Packed, at::Tensor>> cases;
  for (int64_t code = 0; code <= static_cast<int64_t>(Code::BnbFloat4); ++code) {
    for (const int64_t width : widths) {
      for (const int64_t inputs : counts) {
        const int64_t turn = std::ssize(cases), groups = (width + 63) / 64;
        const at::ScalarType scale_dtype = kDtypes[turn % 3];
        const int64_t bytes = width / codes_per_byte(static_cast<Code>(code));
        at::Tensor codes = at::randint(256, {19, bytes}, at::kByte);
        codes.masked_fill_(codes.bitwise_and(127) == 127, 1);  // which is NaN in float8
        const at::Tensor scales = (at::randn({19, groups}) / (code < 2 ? 512 : 32)).to(scale_dtype);
        const auto zeros = at::randint(-8, 8, {19, groups}, at::kChar);
        cases.emplace_back(
            packed_of(codes, scales.view(scale_dtype == at::kFloat ? at::kInt : at::kShort),
                      turn % 2 == 0 && is_integer(static_cast<Code>(code)) ? std::optional(zeros)
                                                                           : std::nullopt,
                      code, 64, scale_dtype),
            at::randn({inputs, width}).to(kDtypes[(turn + code + 1) % 3]));
      }
    }
  }
  return cases;
}

}  // namespace anyshard
