// Products with quantized weights. packed_matrix.h defines their values.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/packed_matrix.h"

namespace anyshard {

// One matrix, or a batch of them. A row's last group may be short.
struct Packed {
  at::Tensor codes;   // uint8, of (..., rows, bytes)
  at::Tensor scales;  // the bits of `scale_dtype` as integers, of (..., rows, groups)
  at::Tensor zeros;   // int8 like the scales, or undefined
  Code code;
  int64_t group;
  at::ScalarType scale_dtype;

  [[nodiscard]] int64_t width() const { return codes.size(-1) * codes_per_byte(code); }
};

// Checks that the parts agree.
Packed packed_of(const at::Tensor& codes, const at::Tensor& scales,
                 const std::optional<at::Tensor>& zeros, int64_t code, int64_t group,
                 at::ScalarType scale_dtype);

at::Tensor unpack(const Packed& weight, at::ScalarType dtype);

// `F.linear(x, unpack(weight))`, or `x @ unpack(weight)` if it `is_turned`. The inputs are not
// quantized. With `ends`, `x` is a matrix whose rows up to ends[i] go with the batch's i-th weight.
at::Tensor packed_linear(const at::Tensor& x, const Packed& weight,
                         const std::optional<at::Tensor>& ends, bool is_turned);

}  // namespace anyshard
