// The inner loop of kernels/fingerprint.h.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/cpu/lanes.h"
#include "kernels/cpu/vector_kernels.h"

namespace anyshard::cpu::CPU_CAPABILITY {

template <class T>
const T* projection_weights(int64_t table) {
  static const auto weights = [] {
    std::array<T, 2 * Projection::kBlock> all{};
    for (size_t i = 0; i < all.size(); ++i) all[i] = static_cast<T>(Projection::weight(i));
    return all;
  }();
  return weights.data() + (table * Projection::kBlock);
}

// Lane i gets the elements i, i + kLanes and so on, however wide this processor's vectors are.
template <class T>
Projection project_ordinary(const T* values, int64_t count, int64_t table) {
  using L = Lanes<T>;
  constexpr int64_t kPairs = std::max<int64_t>(Projection::kLanes / L::kStep, 1);
  const typename L::Vec zero(0);
  std::array<typename L::Pair, kPairs> sums;  // NOLINT(*-member-init)
  sums.fill({zero, zero});
  typename L::Pair squares{zero, zero};
  const auto* weights = projection_weights<typename L::Wide>(table);
  const auto take = [&](int64_t at, const L::Pair& x) {
    typename L::Pair& sum = sums[at / L::kStep % kPairs];
    for (int h = 0; h < 2; ++h) {
      sum[h] = at::vec::fmadd(x[h], L::Vec::loadu(weights + at + (h * L::kHalf)), sum[h]);
      squares[h] = at::vec::fmadd(x[h], x[h], squares[h]);
    }
  };
  int64_t i = 0;
  for (; i + L::kStep <= count; i += L::kStep) take(i, L::load(values + i));
  if (i < count) take(i, L::load(values + i, count - i, T(0)));
  Projection result{.squares = L::total(squares)};
  for (int64_t pair = 0; pair < kPairs; ++pair) {
    const auto scalars = L::scalars(sums[pair]);
    for (int64_t j = 0; j < L::kStep; ++j) {
      result.lanes[((pair * L::kStep) + j) % Projection::kLanes] += scalars[j];
    }
  }
  return result;
}

// For a block that has special values, or whose squares overflow or underflow.
template <class T>
Projection project_any(const T* values, int64_t count, int64_t table) {
  using Wide = Lanes<T>::Wide;
  const Wide huge = static_cast<Wide>(std::numeric_limits<T>::max()) / 2;
  std::array<Wide, Projection::kBlock> rest;  // NOLINT(*-member-init)
  uint32_t specials = 0;
  for (uint32_t i = 0; i < count; ++i) {
    const Wide value = values[i];
    const Wide size = std::abs(value);
    const uint32_t is_special = !(size < huge);
    const uint32_t kind = 1 + (value > 0) + (2 * (value < 0)) + (4 * (size > huge * 2));
    const uint32_t place = (i + 1) * 0x9E3779B1;
    specials += is_special * kind * (place ^ (place >> 15));
    rest[i] = is_special != 0 ? 0 : value;
  }
  Projection result = project_ordinary(rest.data(), count, table);
  if (!result.is_in_range(std::numeric_limits<Wide>::max())) {
    Wide most = 0;
    for (int64_t i = 0; i < count; ++i) most = std::max(most, std::abs(rest[i]));
    const int exponent = std::ilogb(most);
    for (int64_t i = 0; i < count; ++i) rest[i] = std::ldexp(rest[i], -exponent);
    result = project_ordinary(rest.data(), count, table);
    result.exponent = exponent;
  }
  result.specials = specials;
  return result;
}

inline Projection project(c10::ScalarType dtype, const void* block, int64_t count, int64_t table) {
  Projection result;
  with_floating_type(dtype, [&]<class T>(T /*zero*/) {
    const auto* values = static_cast<const T*>(block);
    result = project_ordinary(values, count, table);
    const double huge = static_cast<double>(std::numeric_limits<T>::max()) / 2;
    if (!result.is_in_range(huge * huge / 2)) result = project_any(values, count, table);
  });
  return result;
}

}  // namespace anyshard::cpu::CPU_CAPABILITY
