// Products of float32 matrices on the CPU.
#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// Torch multiplies float32 with MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, which
// torch also has, is twice as fast there.
bool prefers_onednn();

// `F.linear` of two matrices with any strides, by oneDNN where that is preferred.
at::Tensor product(const at::Tensor& x, const at::Tensor& weight);

}  // namespace anyshard
