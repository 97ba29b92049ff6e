// The first pass of a softmax over a row.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/cpu/exp_cpu.h"
#include "kernels/cpu/lanes.h"

namespace anyshard::cpu::CPU_CAPABILITY {

// The row's maximum. It also propagates NaN, which the fast exponential would turn into a number.
template <class T>
at::opmath_type<T> row_maximum(const T* row, int64_t width) {
  using L = Lanes<T>;
  using Wide = L::Wide;
  using Vec = L::Vec;
  const Vec lowest(-std::numeric_limits<Wide>::infinity());
  typename L::Pair best{lowest, lowest};
  typename L::Pair nan{Vec(0), Vec(0)};
  const auto take = [&](const L::Pair& x) {
    for (int h = 0; h < 2; ++h) {
      best[h] = at::vec::clamp_min(x[h], best[h]);
      if constexpr (!Exp<Vec>::kKeepsNan) nan[h] = nan[h] | x[h].isnan();
    }
  };
  int64_t i = 0;
  for (; i + L::kStep <= width; i += L::kStep) take(L::load(row + i));
  if (i < width) take(L::load(row + i, width - i, row[i]));
  if (std::isnan(L::total(nan))) return std::numeric_limits<Wide>::quiet_NaN();
  return std::ranges::max(L::scalars(best));
}

}  // namespace anyshard::cpu::CPU_CAPABILITY
