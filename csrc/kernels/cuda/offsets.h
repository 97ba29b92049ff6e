// From a thread's number to its offsets, in bytes, in N tensors of one shape.
#pragma once

#include <array>

#include "kernels/cuda/launch.h"

namespace anyshard::cuda {

template <size_t N>
class Offsets {
 public:
  using Bytes = std::array<int64_t, N>;

  // Dimensions are added last first. Those that continue the one before are merged into it.
  void add(int64_t size, const Bytes& strides) {
    count_ *= size;
    if (size == 1) return;
    bool continues = ndim_ > 0;
    for (size_t n = 0; continues && n < N; ++n) {
      continues = strides[n] == strides_[ndim_ - 1][n] * sizes_[ndim_ - 1];
    }
    if (continues) {
      sizes_[ndim_ - 1] *= size;
      return;
    }
    TORCH_CHECK(ndim_ < kMostDims, "the CUDA kernels take up to ", kMostDims,
                " strided dimensions");
    sizes_[ndim_] = size;
    strides_[ndim_++] = strides;
  }

  // Joins neighbouring items into ones of up to 16 bytes, and gives their size. The tensors from
  // `first` on hold items and must be contiguous there; those before it must not move there. `bits`
  // is the bitwise or of the addresses and of any other stride.
  int64_t widen(int64_t item, size_t first, uint64_t bits) {
    if (ndim_ == 0) return item;
    for (size_t n = 0; n < N; ++n) {
      if (strides_[0][n] != (n < first ? 0 : item)) return item;
      for (int d = 1; n >= first && d < ndim_; ++d) bits |= strides_[d][n];
    }
    bits |= (sizes_[0] * item) | 16;
    const auto wide = std::max(item, static_cast<int64_t>(bits & -bits));
    sizes_[0] /= wide / item;
    count_ /= wide / item;
    for (size_t n = first; n < N; ++n) strides_[0][n] = wide;
    return wide;
  }

  [[nodiscard]] int64_t count() const { return count_; }

  ANYSHARD_DEVICE Bytes operator()(int64_t i) const {
    Bytes offsets{};
    for (int d = 0; d < ndim_; ++d) {
      // A GPU divides 32-bit numbers several times faster.
      const bool small = ((i | sizes_[d]) >> 32) == 0;
      const int64_t rest =
          small ? static_cast<uint32_t>(i) / static_cast<uint32_t>(sizes_[d]) : i / sizes_[d];
      for (size_t n = 0; n < N; ++n) offsets[n] += (i - (rest * sizes_[d])) * strides_[d][n];
      i = rest;
    }
    return offsets;
  }

 private:
  static constexpr int kMostDims = 25;  // as in torch's own kernels
  int ndim_ = 0;
  int64_t count_ = 1;
  std::array<int64_t, kMostDims> sizes_{};
  std::array<Bytes, kMostDims> strides_{};
};

inline int64_t byte_stride(const at::TensorBase& tensor, int64_t dim) {
  return tensor.stride(dim) * tensor.element_size();
}

// Moving an element needs only its size.
template <size_t kSize>
struct alignas(kSize) Item {
  std::array<unsigned char, kSize> bytes;
};

template <class Body>
void with_item(int64_t size, Body body) {
  if (size == 1) body(Item<1>{});
  if (size == 2) body(Item<2>{});
  if (size == 4) body(Item<4>{});
  if (size == 8) body(Item<8>{});
  if (size == 16) body(Item<16>{});
}

template <class T>
ANYSHARD_DEVICE T& at_offset(uintptr_t base, int64_t bytes) {
  return *reinterpret_cast<T*>(base + bytes);  // NOLINT(performance-no-int-to-ptr)
}

inline uintptr_t address_of(const at::TensorBase& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
}

}  // namespace anyshard::cuda
