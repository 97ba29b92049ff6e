// The fingerprint kernel. Each block of threads reads every n-th stretch of the tensor, and writes
// one row of partial sums.
#include <ATen/OpMathType.h>

#include <cmath>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/offsets.h"
#include "kernels/device_kernels.h"
#include "kernels/fingerprint_rows.h"

namespace anyshard::cuda {
namespace {

template <class T>
struct FingerprintRows {
  struct Sums {
    double lane, squares;
    uint64_t hash;
  };
  using Shared = std::array<Sums, kThreads>;
  static constexpr int kRowLanes = FingerprintRow::kLanes;
  static constexpr int kAtOnce = 8;  // loads that a thread starts before it uses the first

  const T* values;
  int64_t count;
  double least_special;
  FingerprintRow* rows;
  int64_t blocks;

  ANYSHARD_DEVICE void add(Sums& sums, int64_t i, T value) const {
    auto bits = static_cast<int64_t>(static_cast<uint64_t>(i + 1) * FingerprintRow::kOdd);
    bits = static_cast<int64_t>(static_cast<uint64_t>(bits ^ (bits >> 32)) * FingerprintRow::kOdd);
    if constexpr (std::is_integral_v<T>) {
      sums.hash += static_cast<uint64_t>(value) * static_cast<uint64_t>(bits | 1);
    } else if (const double x = static_cast<at::opmath_type<T>>(value);
               std::abs(x) < least_special) {
      sums.lane += ((static_cast<double>(bits) * 0x1p-63) + (bits < 0 ? -0.5 : 0.5)) * x;
      sums.squares += x * x;
    } else {
      const int64_t kind = std::isnan(x) ? 2 : (x < 0 ? -1 : 1) * (std::isinf(x) ? 3 : 1);
      sums.hash += static_cast<uint64_t>(kind) * static_cast<uint64_t>(bits | 1);
    }
  }

  // A thread's elements are a multiple of the lanes apart, so they all go to one.
  ANYSHARD_DEVICE void operator()(int64_t row, const ThreadBlock& block, Shared& of_threads) const {
    constexpr int64_t kStep = int64_t{kAtOnce} * kThreads;
    const int thread = block.thread();
    Sums sums{};
    for (int64_t first = (row * kStep) + thread; first < count; first += blocks * kStep) {
      std::array<T, kAtOnce> loaded{};
      ANYSHARD_UNROLL
      for (int k = 0; k < kAtOnce; ++k) {
        if (const int64_t i = first + (k * kThreads); i < count) loaded[k] = values[i];
      }
      ANYSHARD_UNROLL
      for (int k = 0; k < kAtOnce; ++k) add(sums, first + (k * kThreads), loaded[k]);
    }
    of_threads[thread] = sums;
    block.barrier();
    if (thread >= kLanes) return;
    for (int other = thread + kLanes; other < kThreads; other += kLanes) {
      sums = {sums.lane + of_threads[other].lane, sums.squares + of_threads[other].squares,
              sums.hash + of_threads[other].hash};
    }
    for (int bit = 1; bit < kLanes; bit *= 2) {
      if (bit >= kRowLanes) sums.lane += block.shuffle(sums.lane, bit);
      sums.squares += block.shuffle(sums.squares, bit);
      sums.hash += block.shuffle(sums.hash, bit);
    }
    if (thread < kRowLanes) rows[row].lanes[thread] = sums.lane;
    if (thread != 0) return;
    rows[row].squares = sums.squares;
    rows[row].hash = sums.hash;
  }
};

}  // namespace

void fingerprint_rows(const at::TensorBase& x, double least_special, const at::TensorBase& rows) {
  const auto run = [&](auto zero) {
    using T = decltype(zero);
    for_each_block(
        rows, rows.size(0),
        FingerprintRows<T>{static_cast<const T*>(x.const_data_ptr()), x.numel(), least_special,
                           static_cast<FingerprintRow*>(rows.mutable_data_ptr()), rows.size(0)});
  };
  switch (x.scalar_type()) {
    case at::kChar:
      return run(int8_t{});
    case at::kShort:
      return run(int16_t{});
    case at::kInt:
      return run(int32_t{});
    case at::kLong:
      return run(int64_t{});
    default:
      return with_floating(x.scalar_type(), run);
  }
}

}  // namespace anyshard::cuda
