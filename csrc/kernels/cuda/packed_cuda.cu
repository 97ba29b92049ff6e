// Quantized weights, which kernels/packed_matrix.h defines.
#include <bit>

#include "kernels/cuda/launch.h"
#include "kernels/device_kernels.h"

namespace anyshard::cuda {
namespace {

using Words = Pack<uint32_t>;

// The dtype is no template parameter, since each would make another copy of every kernel.
ANYSHARD_DEVICE float float_at(const void* from, c10::ScalarType dtype, int64_t at) {
  if (dtype == c10::kFloat) return static_cast<const float*>(from)[at];
  if (dtype == c10::kHalf) return static_cast<const c10::Half*>(from)[at];
  return static_cast<const c10::BFloat16*>(from)[at];
}

template <class T, size_t kCount>
ANYSHARD_DEVICE void load_as(const void* from, int64_t at, std::array<float, kCount>& to) {
  ANYSHARD_UNROLL
  for (size_t first = 0; first < kCount; first += Pack<T>::kSize) {
    const auto pack = *reinterpret_cast<const Pack<T>*>(static_cast<const T*>(from) + at + first);
    ANYSHARD_UNROLL
    for (int i = 0; i < Pack<T>::kSize; ++i) to[first + i] = pack.items[i];
  }
}

template <class T, size_t kCount>
ANYSHARD_DEVICE void store_as(void* to, int64_t at, const std::array<float, kCount>& from) {
  ANYSHARD_UNROLL
  for (size_t first = 0; first < kCount; first += Pack<T>::kSize) {
    Pack<T> pack{};
    ANYSHARD_UNROLL
    for (int i = 0; i < Pack<T>::kSize; ++i) pack.items[i] = from[first + i];
    store_whole(static_cast<T*>(to) + at + first, pack);
  }
}

// The value of a word's i-th code. A GPU converts integers slowly, so their bits go into a float's.
template <Code kCode>
ANYSHARD_DEVICE float value_in(uint32_t word, int i, const CodeTable& table) {
  if constexpr (kCode == Code::Int4) return table[(word >> (4 * i)) & 15];
  const uint32_t byte = (word >> (8 * i)) & 255;
  if constexpr (kCode == Code::Int8) {
    return std::bit_cast<float>(byte ^ 0x4B000080U) - (0x1p23F + 128);
  }
  return std::bit_cast<float>(((byte & 128) << 24) | ((byte & 127) << 20)) * 0x1p120F;
}

struct OfMatrix {
  using Shared = CodeTable;
  PackedMatrix weight;
  CodeTable values = values_of(weight.code);

  ANYSHARD_DEVICE void share_values(const ThreadBlock& block, Shared& table) const {
    if (block.thread() < 16) table[block.thread()] = values[block.thread()];
    block.barrier();
  }
  [[nodiscard]] ANYSHARD_DEVICE float scale(int64_t group) const {
    return float_at(weight.scales, weight.scale_dtype, group);
  }
  [[nodiscard]] ANYSHARD_DEVICE float zero(int64_t group) const {
    return weight.zeros ? static_cast<float>(weight.zeros[group]) : 0;
  }
};

// A thread unpacks 8 weights.
template <Code kCode>
struct UnpackRows : OfMatrix {
  static constexpr int kEach = 8, kInWord = 4 * codes_per_byte(kCode);
  void* out;
  c10::ScalarType dtype;

  ANYSHARD_DEVICE void operator()(int64_t number, const ThreadBlock& block, Shared& table) const {
    share_values(block, table);
    const int64_t at = ((number * kThreads) + block.thread()) * kEach, row = at / weight.width;
    if (row >= weight.rows) return;
    const auto column = static_cast<uint32_t>(at - (row * weight.width));
    const int64_t group = (row * weight.groups) + (column / static_cast<uint32_t>(weight.group));
    const float factor = scale(group), shift = zero(group);
    const uint32_t* words = reinterpret_cast<const uint32_t*>(weight.codes) + (at / kInWord);
    std::array<float, kEach> found{};
    ANYSHARD_UNROLL
    for (int i = 0; i < kEach; ++i)
      found[i] = (value_in<kCode>(words[i / kInWord], i % kInWord, table) - shift) * factor;
    if (dtype == c10::kFloat) store_as<float>(out, at, found);
    if (dtype == c10::kHalf) store_as<c10::Half>(out, at, found);
    if (dtype == c10::kBFloat16) store_as<c10::BFloat16>(out, at, found);
  }
};

// A warp multiplies kRows rows by one input, and its lanes take 16 bytes of each row in turn. The
// blocks for the other inputs come next, and find those rows in the cache.
template <Code kCode>
struct PackedRows : OfMatrix {
  static constexpr int kRows = 4, kInWord = 4 * codes_per_byte(kCode), kEach = 4 * kInWord;
  const void* x;
  void* out;
  c10::ScalarType dtype;
  int64_t inputs;

  ANYSHARD_DEVICE void operator()(int64_t number, const ThreadBlock& block, Shared& table) const {
    share_values(block, table);
    const int lane = block.thread() % kLanes;
    const int64_t input = number % inputs;
    const int64_t first = ((number / inputs * kWarps) + (block.thread() / kLanes)) * kRows;
    const auto packs = static_cast<int>(weight.width / kEach);
    const auto in_group = static_cast<int>(weight.group / kEach);
    std::array<float, kRows> sums{};
    for (int pack = lane; pack < packs; pack += kLanes) {
      std::array<Words, kRows> words{};
      std::array<float, kRows> scales{}, zeros{};
      ANYSHARD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const int64_t row = std::min(first + r, weight.rows - 1);
        words[r] = reinterpret_cast<const Words*>(weight.codes)[(row * packs) + pack];
        const int64_t group = (row * weight.groups) + (pack / in_group);
        scales[r] = scale(group), zeros[r] = zero(group);
      }
      std::array<float, kEach> given{};
      const int64_t at = (input * weight.width) + (int64_t{pack} * kEach);
      if (dtype == c10::kFloat) load_as<float>(x, at, given);
      if (dtype == c10::kHalf) load_as<c10::Half>(x, at, given);
      if (dtype == c10::kBFloat16) load_as<c10::BFloat16>(x, at, given);
      float total = 0;
      ANYSHARD_UNROLL
      for (int i = 0; i < kEach; ++i) total += given[i];
      ANYSHARD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        float sum = weight.zeros ? -zeros[r] * total : 0;
        ANYSHARD_UNROLL
        for (int i = 0; i < kEach; ++i)
          sum += value_in<kCode>(words[r].items[i / kInWord], i % kInWord, table) * given[i];
        sums[r] += sum * scales[r];
      }
    }
    ANYSHARD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      for (int bit = 1; bit < kLanes; bit *= 2) sums[r] += block.shuffle(sums[r], bit);
      if (lane != 0 || first + r >= weight.rows) continue;
      const int64_t at = (input * weight.rows) + first + r;
      if (dtype == c10::kFloat) static_cast<float*>(out)[at] = sums[r];
      if (dtype == c10::kHalf) static_cast<c10::Half*>(out)[at] = sums[r];
      if (dtype == c10::kBFloat16) static_cast<c10::BFloat16*>(out)[at] = sums[r];
    }
  }
};

// All 4-bit codes share one kernel, and differ in their tables.
template <template <Code> class Body, class... Rest>
void launch_for(const PackedMatrix& weight, const at::TensorBase& on, int64_t blocks,
                Rest... rest) {
  if (weight.code == Code::Int8) for_each_block(on, blocks, Body<Code::Int8>{{weight}, rest...});
  if (weight.code == Code::Float8)
    for_each_block(on, blocks, Body<Code::Float8>{{weight}, rest...});
  if (weight.code >= Code::Int4) for_each_block(on, blocks, Body<Code::Int4>{{weight}, rest...});
}

}  // namespace

void unpack(const PackedMatrix& weight, const at::TensorBase& result) {
  const int64_t blocks = ceil_div(result.numel(), kThreads * UnpackRows<Code::Int4>::kEach);
  launch_for<UnpackRows>(weight, result, blocks, result.mutable_data_ptr(), result.scalar_type());
}

void packed_product(const at::TensorBase& x, const PackedMatrix& weight,
                    const at::TensorBase& result) {
  const int64_t inputs = x.numel() / weight.width;
  const int64_t blocks = inputs * ceil_div(weight.rows, kWarps * PackedRows<Code::Int4>::kRows);
  launch_for<PackedRows>(weight, x, blocks, x.const_data_ptr(), result.mutable_data_ptr(),
                         x.scalar_type(), inputs);
}

}  // namespace anyshard::cuda
