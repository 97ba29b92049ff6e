// One step of keyed_bernoulli, on any device.
#pragma once

#include <ATen/core/PhiloxRNGEngine.h>

#include "layout/shape.h"

namespace anyshard {

struct KeyedBernoulli {
  static constexpr int64_t kDraws = 4;  // what one round of Philox gives

  const int64_t* key;
  uint64_t stream;
  uint64_t threshold;  // the chance, times 2^32
  bool* out;
  int64_t length;

  [[nodiscard]] int64_t steps() const { return ceil_div(length, kDraws); }

  C10_HOST_DEVICE void operator()(int64_t step) const {
    at::Philox4_32 engine(*key, stream, step);
    for (int64_t k = 0; k < kDraws; ++k) {
      const bool drawn = engine() < threshold;
      if ((step * kDraws) + k < length) out[(step * kDraws) + k] = drawn;
    }
  }
};

}  // namespace anyshard
