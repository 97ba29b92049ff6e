// The native kernels against their ATen forms, at every length around a vector's. Tensors here are
// exactly as large as their data, so AddressSanitizer sees any step past an end.
#include <ATen/ATen.h>
#include <ATen/Version.h>
#include <ATen/core/grad_mode.h>
#include <gtest/gtest.h>

#include "kernels/dispatch.h"
#include "kernels/loss_rows.h"
#include "kernels/masked_gather.h"
#include "kernels/output.h"
#include "kernels/reduce.h"
#include "kernels/top_indices.h"
#include "packed_cases.h"

namespace anyshard {
namespace {

constexpr std::array kFloats{at::kFloat, at::kDouble, at::kBFloat16, at::kHalf};

template <class Kernel>
void expect_both_forms_agree(Kernel kernel) {
  const at::NoGradGuard no_grad;
  const at::Tensor native = kernel();
  force_aten_kernels(true);
  const at::Tensor aten = kernel();
  force_aten_kernels(false);
  const double tolerance = at::isReducedFloatingType(aten.scalar_type()) ? 2e-2 : 1e-4;
  ASSERT_EQ(native.sizes(), aten.sizes());
  ASSERT_TRUE(native.allclose(aten, tolerance, tolerance)) << native.sizes() << native.dtype();
}

TEST(Kernels, PackedWeights) {
  for (const auto& [weight, x] : packed_cases({32, 160}, {1, 6})) {
    expect_both_forms_agree([&] { return unpack(weight, x.scalar_type()); });
    expect_both_forms_agree([&] { return packed_linear(x, weight, {}, false); });
  }
}

TEST(Kernels, LossRows) {
  for (const auto dtype : kFloats) {
    for (int64_t width = 0; width < 70; ++width) {
      const bool plain = width % 2 == 0;
      const auto wide = dtype == at::kDouble ? at::kDouble : at::kFloat;
      const at::Tensor logits = at::randn({3, width}).to(dtype);
      const at::Tensor index = at::randint(-1, width + 10, {3, 4}, at::kLong);
      const at::Tensor weight = plain ? at::Tensor() : at::rand({width}, wide);
      const RowOptions options{5, plain ? 0 : 2.0, 0.7, !plain, false};
      const at::Tensor factors = at::rand({3, kFactors + 4}, wide);
      expect_both_forms_agree([&] { return row_stats(logits, index, weight, options); });
      expect_both_forms_agree(
          [&] { return row_gradient(logits, index, weight, options, factors); });
    }
  }
}

TEST(Kernels, Reductions) {
  for (const auto dtype :
       {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf, at::kChar, at::kLong}) {
    for (const int64_t length : {1, 7, 16, 31, 32, 33, 513}) {
      for (const Op op : {Op::Sum, Op::Avg, Op::Max, Op::Min}) {
        if (op == Op::Avg && !at::isFloatingType(dtype)) continue;
        const auto values = [&] { return at::randint(-128, 128, {length}).to(dtype); };
        const std::array inputs{values(), values(), values()};
        const std::array sources{region_of(inputs[0]), region_of(inputs[1]), region_of(inputs[2])};
        expect_both_forms_agree([&] {
          at::Tensor result = at::empty({length}, dtype);
          reduce(region_of(result), sources, op);
          return result;
        });
      }
    }
  }
}

TEST(Kernels, Lookups) {
  for (const auto dtype : kFloats) {
    for (const int64_t length : {0, 1, 6}) {
      const at::Tensor shard = at::randn({4, length, 3}).to(dtype).permute({2, 1, 0});
      at::Tensor index = at::randint(0, 12, {2, 39, 3}, at::kLong);
      index[0][0][0] = INT64_MAX;
      const at::Tensor values = at::randint(4, index.sizes()).to(dtype);
      const at::Tensor rows = at::randint(4, {2, 39, 3, 4}).to(dtype);
      expect_both_forms_agree([&] { return masked_gather(shard, 1, index, 3); });
      expect_both_forms_agree([&] { return masked_gather(shard.mT(), 2, index.mT(), 3); });
      expect_both_forms_agree(
          [&] { return masked_gather(shard.mT().contiguous(), 2, index.mT(), 3); });
      expect_both_forms_agree(
          [&] { return masked_scatter_add(values, 1, index, 3, shard.sizes()); });
      expect_both_forms_agree([&] { return masked_embedding(index, shard[0], 3, 4); });
      expect_both_forms_agree([&] { return masked_embedding_add(index, rows, 3, 4, length); });
    }
  }
}

TEST(Kernels, TopIndices) {
  for (const auto dtype : kFloats) {
    for (const int64_t width : {1, 5, 33, 100, 700}) {
      const at::Tensor logits =
          at::randint(-2, 9, {4, width}).log().to(dtype);  // ties, -inf and NaN
      for (const int64_t k : {int64_t{1}, width / 3, width}) {
        expect_both_forms_agree([&] { return top_indices(logits, k); });
      }
    }
  }
}

TEST(Kernels, ALargeGradientIsStreamed) {
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    const at::Tensor logits = at::randn({43, 100'003}).to(dtype);
    const at::Tensor index = at::randint(100'003, {43, 2}, at::kLong);
    const at::Tensor factors = at::rand({43, kFactors + 2});
    expect_both_forms_agree([&] { return row_gradient(logits, index, {}, {}, factors); });
  }
}

TEST(Output, AFreedLargeResultIsUsedAgainButALiveOneNever) {
  const auto large = [] { return new_output({3 << 20}, at::kByte, at::kCPU); };
  const int first = large().fill_(7)[0].item<int>();
  const at::Tensor second = large();
  EXPECT_EQ(second[-1].item<int>(), first);
  EXPECT_NE(large().const_data_ptr(), second.const_data_ptr());
}

}  // namespace
}  // namespace anyshard

// Runs with the vector instructions that its argument names, or skips where the CPU lacks them.
int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const std::string wanted = argc > 1 ? argv[1] : "DEFAULT";
#ifdef __x86_64__
  if ((wanted == "AVX2" && !__builtin_cpu_supports("avx2")) ||
      (wanted == "AVX512" && !__builtin_cpu_supports("avx512dq"))) {
    std::cout << "skipped: this CPU has no " << wanted << "\n";
    return 77;
  }
#endif
  std::string lower = wanted;
  std::ranges::transform(lower, lower.begin(), [](char c) { return std::tolower(c); });
  setenv("ATEN_CPU_CAPABILITY", lower.c_str(), 1);
  if (anyshard::vector_kernels().name != wanted) return 1;
  at::manual_seed(0);
  return RUN_ALL_TESTS();
}
