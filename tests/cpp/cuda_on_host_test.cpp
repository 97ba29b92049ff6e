// The CUDA kernels, compiled for the host and run a thread at a time, against the CPU kernels.
#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <gtest/gtest.h>

#include "kernels/copy.h"
#include "kernels/dispatch.h"
#include "kernels/loss_rows.h"
#include "kernels/masked_gather.h"

// In a namespace of their own, since a CUDA build links the real ones too.
#define cuda cuda_on_host
#include "kernels/cuda/copy_cuda.cu"
#include "kernels/cuda/loss_rows_cuda.cu"
#include "kernels/cuda/masked_gather_cuda.cu"
#undef cuda

namespace anyshard {
namespace {

namespace host = cuda_on_host;
constexpr DeviceKernels kOnHost{host::masked_gather, host::masked_scatter_add, host::copy,
                                host::row_stats, host::row_gradient};

template <class Kernel>
void expect_as_on_the_cpu(Kernel kernel) {
  const at::NoGradGuard no_grad;
  const at::Tensor expected = kernel();
  force_aten_kernels(true);
  lend_device_kernels(&kOnHost);
  const at::Tensor actual = kernel();
  lend_device_kernels(nullptr);
  force_aten_kernels(false);
  const double tolerance = at::isReducedFloatingType(actual.scalar_type()) ? 2e-2 : 1e-4;
  ASSERT_EQ(actual.sizes(), expected.sizes());
  ASSERT_TRUE(actual.allclose(expected, tolerance, tolerance, /*equal_nan=*/true))
      << actual.sizes() << actual.dtype();
}

TEST(CudaOnHost, OffsetsPast32Bits) {
  host::Offsets<2> offsets;
  offsets.add(100'000, {4, 8});
  offsets.add(1, {7, 7});
  offsets.add(3, {400'000, 800'000});
  offsets.add(1 << 20, {2'000'000, 0});
  EXPECT_EQ(offsets.count(), 300'000LL << 20);
  EXPECT_EQ(offsets((1'000'000LL * 300'000) + 200'001),
            (std::array<int64_t, 2>{2'000'000'800'004, 1'600'008}));
}

TEST(CudaOnHost, ItemsAreOnlyAsWideAsEverythingIsAligned) {
  const auto widened = [](int64_t length, int64_t stride, uint64_t address) {
    host::Offsets<1> offsets;
    offsets.add(length, {1});
    offsets.add(2, {stride});
    return offsets.widen(1, 0, address);
  };
  EXPECT_EQ(widened(64, 128, 256), 16);
  EXPECT_EQ(widened(24, 128, 256), 8);
  EXPECT_EQ(widened(64, 132, 256), 4);
  EXPECT_EQ(widened(64, 128, 258), 2);
}

TEST(CudaOnHost, RunCopies) {
  const at::Tensor from = at::randint(256, {4096}, at::kByte);
  for (const int64_t unit : {1, 2, 4, 8, 16}) {
    const Blocks runs{{unit, 2 * unit}, 5, 9 * unit, {{5 * unit, unit}}};
    const Blocks range = Blocks::range(3 * unit, runs.size());
    for (const auto& pair :
         {std::pair(runs, range), std::pair(range, runs), std::pair(runs, runs)}) {
      expect_as_on_the_cpu([&] {
        at::Tensor to = at::zeros_like(from);
        copy(region_of(to, pair.first), region_of(from, pair.second));
        return to;
      });
    }
  }
}

TEST(CudaOnHost, Lookups) {
  for (const auto dtype : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf, at::kComplexDouble}) {
    for (const int64_t length : {0, 1, 6}) {
      at::globalContext().setDeterministicAlgorithms(length != 1 && dtype != at::kFloat, false);
      const at::Tensor shard = at::randn({4, length, 3}).to(dtype).permute({2, 1, 0});
      at::Tensor index = at::randint(0, 12, {2, 39, 3}, at::kLong);
      index[0][0][0] = INT64_MAX;
      const at::Tensor values = dtype == at::kComplexDouble
                                    ? at::randn(index.sizes(), dtype)
                                    : at::randint(4, index.sizes()).to(dtype);
      const at::Tensor rows = at::randint(4, {2, 39, 3, 4}).to(dtype);
      expect_as_on_the_cpu([&] { return masked_gather(shard, 1, index, 3); });
      expect_as_on_the_cpu(
          [&] { return masked_gather(shard.mT(), 2, index.mT().to(at::kInt).abs(), 3); });
      expect_as_on_the_cpu([&] { return masked_scatter_add(values, 1, index, 3, shard.sizes()); });
      expect_as_on_the_cpu([&] { return masked_embedding(index, shard[0], 3, 4); });
      expect_as_on_the_cpu([&] { return masked_embedding(index, shard[0].contiguous(), 3, 4); });
      expect_as_on_the_cpu([&] { return masked_embedding_add(index, rows, 3, 4, length); });
    }
  }
  at::globalContext().setDeterministicAlgorithms(false, false);
}

TEST(CudaOnHost, LossRows) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (const auto dtype : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}) {
    for (const int64_t width : {0, 1, 511, 513, 4097, 9000}) {
      for (const int variant : {0, 1, 2}) {
        const auto wide = dtype == at::kDouble ? at::kDouble : at::kFloat;
        const at::Tensor logits = (3 * at::randn({3, 3, width})).to(dtype).narrow(1, 1, 2);
        logits[0][1].slice(0, 0, width / 2).fill_(-kInfinity);
        logits[1][0].fill_(-kInfinity);
        logits[1][1].add_(1e4);
        logits[2][0].fill_(std::nan(""));  // and ignored
        at::Tensor index = at::randint(-1, width + 10, {6, variant == 2 ? 600 : 1}, at::kLong);
        index[4].fill_(-1);
        const at::Tensor weight = variant == 0 ? at::Tensor() : at::rand({width}, wide) + 0.1;
        const RowOptions options{5, variant == 2 ? 2.0 : 0, 0.7, variant > 0, true};
        expect_as_on_the_cpu([&] { return row_stats(logits, index, weight, options); });

        at::Tensor factors = at::rand({6, kFactors + index.size(1)}, wide);
        const RowOptions every_row{5, options.softcap};  // no logit may lie above its shift
        factors.select(1, kShift).copy_(
            row_stats(logits, index, weight, every_row).select(1, kMax).clamp_min(0));
        factors[4].zero_();
        expect_as_on_the_cpu([&] { return row_gradient(logits, index, weight, options, factors); });
        expect_as_on_the_cpu([&] {
          return row_gradient(logits.clone(at::MemoryFormat::Contiguous), index, weight, options,
                              factors, /*in_place=*/true);
        });
      }
    }
  }
}

}  // namespace
}  // namespace anyshard
