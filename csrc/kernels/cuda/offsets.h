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
      // The outermost dimension needs no division, and a GPU does one of 32 bits far faster.
      int64_t rest = 0;
      if (d + 1 < ndim_) {
        const bool small = ((i | sizes_[d]) >> 32) == 0;
        rest = small ? static_cast<uint32_t>(i) / static_cast<uint32_t>(sizes_[d]) : i / sizes_[d];
      }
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

template <class Body>
void with_floating(at::ScalarType dtype, Body body) {
  if (dtype == at::kFloat) return body(0.0F);
  if (dtype == at::kDouble) return body(0.0);
  if (dtype == at::kBFloat16) return body(at::BFloat16(0));
  TORCH_CHECK(dtype == at::kHalf, "this CUDA kernel is not implemented for ", dtype);
  body(at::Half(0));
}

// For a tensor that is float32 or float64.
template <class Body>
void with_wide(const at::TensorBase& like, Body body) {
  like.scalar_type() == at::kDouble ? body(0.0) : body(0.0F);
}

// A pointer and not a number, so that nvcc knows it to be in global memory.
using Address = std::byte*;

template <class T>
ANYSHARD_DEVICE T& at_offset(Address base, int64_t bytes) {
  return *reinterpret_cast<T*>(base + bytes);
}

inline Address address_of(const at::TensorBase& tensor) {
  // NOLINTNEXTLINE(*-const-cast): the mutable pointer would copy a copy-on-write input
  return static_cast<Address>(const_cast<void*>(tensor.const_data_ptr()));
}

inline uintptr_t address_bits(const at::TensorBase& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
}

}  // namespace anyshard::cuda
