// The greatest values of a row. Few can beat the least that is kept, so vectors skip the rest.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/lanes.h"

namespace anyshard::cpu::CPU_CAPABILITY {

template <class T>
void top_indices_of(const T* row, int64_t width, int64_t k, int64_t* out) {
  using L = Lanes<T>;
  using Wide = L::Wide;
  using Entry = std::pair<Wide, int64_t>;
  // NaN is the greatest, as in torch, and among equals the earlier wins.
  const auto beats = [](const Entry& a, const Entry& b) {
    if (std::isnan(a.first) != std::isnan(b.first)) return std::isnan(a.first);
    return a.first > b.first || (!(a.first < b.first) && a.second < b.second);
  };
  std::vector<Entry> kept(k);  // a heap, with the least first
  for (int64_t i = 0; i < k; ++i) kept[i] = {row[i], i};
  std::ranges::make_heap(kept, beats);
  const auto offer = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Entry entry{row[i], i};
      if (entry.first <= kept[0].first || !beats(entry, kept[0])) continue;
      std::ranges::pop_heap(kept, beats);
      kept.back() = entry;
      std::ranges::push_heap(kept, beats);
    }
  };
  int64_t i = k;
  for (; i + L::kStep <= width; i += L::kStep) {
    __builtin_prefetch(reinterpret_cast<const char*>(row + i) + 4096, 0, 2);
    const auto [low, high] = L::load(row + i);
    const typename L::Vec least(kept[0].first);
    if ((low.le(least) * high.le(least)).zero_mask() != 0) offer(i, i + L::kStep);
  }
  offer(i, width);
  std::ranges::transform(kept, out, &Entry::second);
  std::sort(out, out + k);
}

inline void top_indices(c10::ScalarType dtype, const void* row, int64_t width, int64_t k,
                        int64_t* out) {
  if (dtype == c10::kFloat) top_indices_of(static_cast<const float*>(row), width, k, out);
  if (dtype == c10::kDouble) top_indices_of(static_cast<const double*>(row), width, k, out);
  if (dtype == c10::kBFloat16)
    top_indices_of(static_cast<const c10::BFloat16*>(row), width, k, out);
  if (dtype == c10::kHalf) top_indices_of(static_cast<const c10::Half*>(row), width, k, out);
}

}  // namespace anyshard::cpu::CPU_CAPABILITY
