// Reduces the ranks' pieces in rank order, in one pass, where NCCL's reduction will not do.
#include <ATen/OpMathType.h>

#include "kernels/cuda/arithmetic.h"
#include "kernels/cuda/offsets.h"
#include "kernels/device_kernels.h"

namespace anyshard::cuda {
namespace {

template <class T, size_t kCount>
struct Reduce {
  using Wide = at::opmath_type<T>;
  struct alignas(sizeof(T) * kCount) Values {
    std::array<T, kCount> items;
  };

  Values* to;
  const Values* terms;
  int64_t ranks;
  int64_t length;
  Op op;

  [[nodiscard]] ANYSHARD_DEVICE Wide combined(Wide a, Wide b) const {
    if (op == Op::Sum || op == Op::Avg) return static_cast<Wide>(a + b);
    if constexpr (std::is_floating_point_v<Wide>) {
      return op == Op::Max ? greater(a, b) : -greater(-a, -b);
    } else {
      return (a > b) == (op == Op::Max) ? a : b;
    }
  }

  ANYSHARD_DEVICE void operator()(int64_t i) const {
    Values values = terms[i];
    std::array<Wide, kCount> total{};
    for (size_t k = 0; k < kCount; ++k) total[k] = static_cast<Wide>(values.items[k]);
    for (int64_t rank = 1; rank < ranks; ++rank) {
      values = terms[(rank * length) + i];
      for (size_t k = 0; k < kCount; ++k)
        total[k] = combined(total[k], static_cast<Wide>(values.items[k]));
    }
    for (size_t k = 0; k < kCount; ++k) {
      if constexpr (std::is_floating_point_v<Wide>) {
        if (op == Op::Avg) total[k] /= static_cast<Wide>(ranks);
      }
      values.items[k] = static_cast<T>(total[k]);
    }
    to[i] = values;
  }
};

template <class T, size_t kCount>
void reduce_by(const at::TensorBase& to, const at::TensorBase& terms, Op op) {
  using Values = typename Reduce<T, kCount>::Values;
  const int64_t length = to.numel() / static_cast<int64_t>(kCount);
  for_each_item(to, length,
                Reduce<T, kCount>{static_cast<Values*>(to.mutable_data_ptr()),
                                  static_cast<const Values*>(terms.const_data_ptr()),
                                  terms.numel() / to.numel(), length, op});
}

template <class T>
bool reduce_as(const at::TensorBase& to, const at::TensorBase& terms, Op op) {
  if (to.scalar_type() != c10::CppTypeToScalarType<T>::value) return false;
  const bool aligned = (address_bits(to) | address_bits(terms) | to.nbytes()) % 16 == 0;
  (aligned ? reduce_by<T, Pack<T>::kSize> : reduce_by<T, 1>)(to, terms, op);
  return true;
}

template <class... T>
bool reduce_as_any(const at::TensorBase& to, const at::TensorBase& terms, Op op) {
  return (reduce_as<T>(to, terms, op) || ...);
}

}  // namespace

bool reduce(const at::TensorBase& to, const at::TensorBase& terms, Op op) {
  return reduce_as_any<at::BFloat16, at::Half, float, double, int16_t, uint16_t, uint32_t,
                       uint64_t>(to, terms, op);
}

}  // namespace anyshard::cuda
