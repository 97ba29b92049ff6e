// The CUDA kernels, compiled for the host and run on its threads, against the CPU's forms.
#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <c10/util/ScopeExit.h>
#include <gtest/gtest.h>

#include "kernels/copy.h"
#include "kernels/device_fingerprint.h"
#include "kernels/dispatch.h"
#include "kernels/divergence.h"
#include "kernels/divergence_columns.h"
#include "kernels/fingerprint_rows.h"
#include "kernels/indices.h"
#include "kernels/keyed_draw.h"
#include "kernels/keyed_draws.h"
#include "kernels/loss_rows.h"
#include "kernels/masked_gather.h"
#include "kernels/moments.h"
#include "kernels/reduce.h"
#include "kernels/row_totals.h"
#include "packed_cases.h"

// In a namespace of their own, since a CUDA build links the real ones too.
#define cuda cuda_on_host
#include "host_launch.h"
// After the above, which they build on.
#include "kernels/cuda/kernels.cu"
#undef cuda

namespace anyshard {
namespace {

namespace host = cuda_on_host;
constexpr DeviceKernels kOnHost{host::masked_gather,
                                host::masked_scatter_add,
                                host::masked_sorted_add,
                                host::assert_in_range,
                                host::copy,
                                host::reduce,
                                host::row_stats,
                                host::row_totals,
                                host::row_factors,
                                host::row_gradient,
                                host::keyed_draws,
                                host::divergence_stats,
                                host::divergence_gradients,
                                host::row_moments,
                                host::row_affine,
                                host::fingerprint_rows,
                                host::unpack,
                                host::packed_product};

template <class Kernel>
auto on_the_device(Kernel kernel) {
  const at::NoGradGuard no_grad;
  force_aten_kernels(true);
  lend_device_kernels(&kOnHost);
  const auto restore = c10::make_scope_exit([] {
    lend_device_kernels(nullptr);
    force_aten_kernels(false);
  });
  return kernel();
}

template <class Kernel>
void expect_as_on_the_cpu(Kernel kernel) {
  const at::NoGradGuard no_grad;
  const at::Tensor expected = kernel();
  const at::Tensor actual = on_the_device(kernel);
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

// In bfloat16, 256 + 1 is 256.
TEST(CudaOnHost, OneIndexManyTimesIsSummedInFloat32) {
  const at::Tensor index = at::full({4096}, 7, at::kLong);
  const at::Tensor table = on_the_device(
      [&] { return masked_embedding_add(index, at::ones({4096, 2}, at::kBFloat16), 5, -1, 3); });
  EXPECT_TRUE(table.equal(at::tensor({0, 0, 0, 0, 4096, 4096}).view({3, 2}).to(at::kBFloat16)));
}

TEST(CudaOnHost, RunsOfEqualIndicesEndAnywhereAroundACut) {
  at::globalContext().setDeterministicAlgorithms(true, false);
  for (const int64_t run :
       {kStretch - 1, kStretch, kStretch + 1, 2 * kStretch, (3 * kStretch) + 2}) {
    const at::Tensor line = at::arange(4 * run).div(run, "floor");
    const at::Tensor index = at::stack({line.flip(0), line.index_select(0, at::randperm(4 * run))});
    const at::Tensor values = at::randint(4, index.sizes(), at::kFloat);
    expect_as_on_the_cpu([&] { return masked_scatter_add(values, 1, index, 1, {2, 3}); });
    expect_as_on_the_cpu([&] { return masked_scatter_add(values.t(), 0, index.t(), 0, {3, 2}); });
    expect_as_on_the_cpu([&] { return masked_embedding_add(index[1], values.t(), 0, 2, 4); });
  }
  at::globalContext().setDeterministicAlgorithms(false, false);
}

TEST(CudaOnHost, AnIndexOutOfRangeIsAnAssertion) {
  const auto check = [](int64_t value, std::optional<int64_t> ignored) {
    on_the_device([&] {
      check_range(at::tensor({int64_t{0}, value, int64_t{4}}), 5, ignored, "", "", false);
    });
  };
  EXPECT_NO_THROW(check(-100, -100));
  EXPECT_THROW(check(-100, std::nullopt), c10::Error);
  EXPECT_THROW(check(-1, -100), c10::Error);
  EXPECT_THROW(check(5, -100), c10::Error);
}

TEST(CudaOnHost, ReductionsHaveTheBitsOfTheCpus) {
  using enum at::ScalarType;
  for (const auto dtype : {Half, BFloat16, Float, Double, Short, UInt16, UInt32, UInt64, Long}) {
    for (const Op op : {Op::Sum, Op::Avg, Op::Max, Op::Min}) {
      const bool floating = at::isFloatingType(dtype);
      if (op == Op::Avg && !floating) continue;
      for (const int64_t length : {5, 64}) {
        at::Tensor terms = at::randn({3, length}, at::kDouble) * 9000;
        if (floating) terms.diagonal().fill_(std::nan(""));
        terms = (floating ? terms : terms.to(Long)).to(dtype);
        const auto reduced = [&] {
          at::Tensor total = at::empty({length}, dtype);
          const auto bytes = static_cast<int64_t>(total.nbytes());
          const auto of = [&](int rank) {
            return region_of(terms, Blocks::range(rank * bytes, bytes));
          };
          reduce(region_of(total), std::array{of(0), of(1), of(2)}, op);
          return floating ? total.nan_to_num(12345) : total;
        };
        EXPECT_TRUE(on_the_device(reduced).equal(reduced())) << dtype << " " << op_name(op);
      }
    }
  }
}

TEST(CudaOnHost, KeyedDraws) {
  const auto draw = [](int64_t key, int64_t start, double chance) {
    return keyed_draws(at::tensor(key), at::arange(3) * 3333 + start, at::arange(3333), at::kBool,
                       chance);
  };
  const at::Tensor drawn = on_the_device([&] { return draw(1, 0, 0.25); });
  EXPECT_TRUE(drawn.equal(draw(1, 0, 0.25)));
  const auto share = [](const at::Tensor& mask) {
    return mask.to(at::kDouble).mean().item<double>();
  };
  EXPECT_NEAR(share(drawn), 0.25, 0.02);
  EXPECT_NEAR(share(drawn & draw(2, 0, 0.25)), 0.0625, 0.01);
  EXPECT_NEAR(share(drawn & draw(1, 9999, 0.25)), 0.0625, 0.01);
  EXPECT_EQ(share(draw(1, 0, 0)), 0);
  EXPECT_EQ(share(draw(1, 0, 1)), 1);
}

TEST(CudaOnHost, RowTotalsAndFactors) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (const auto dtype : {at::kFloat, at::kDouble}) {
    for (const bool more : {false, true}) {
      const at::Tensor logits = 3 * at::randn({5, 9}, dtype);
      logits[1].slice(0, 0, 4).fill_(-kInfinity);
      logits[2][8].fill_(std::nan(""));
      const at::Tensor index = at::randint(-1, 9, {5, 3}, at::kLong);
      const at::Tensor weight = at::rand({9}, dtype);
      RowOptions options{0, 0, 0.7, more};
      std::vector<at::Tensor> stats;
      for (const int64_t width : {4, 0, 5}) {
        stats.push_back(row_stats(logits.narrow(1, options.start, width), index,
                                  more ? weight.narrow(0, options.start, width) : at::Tensor(),
                                  options));
        options.start += width;
      }
      const auto totals = [&] { return row_totals(at::stack(stats), index, more, options); };
      for (int which = 0; which < kTotals; ++which) {
        expect_as_on_the_cpu([&] { return totals()[which]; });
      }
      const std::vector<at::Tensor> all = totals();
      const std::vector kept{all[kEntropy], all[kRowMax], all[kLogSum], all[kAllWeight]};
      const std::vector grads{at::randn({3, 5}, dtype).t(), at::randn({5}, dtype),
                              at::randn({1}, dtype).expand({5}), at::randn({5}, dtype)};
      expect_as_on_the_cpu([&] { return row_factors(index, kept, grads, more, options); });
    }
  }
}

TEST(CudaOnHost, LossRows) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (const auto dtype : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}) {
    for (const int64_t width : {0, 1, 513, 9000}) {
      for (const int variant : {0, 1, 2}) {
        const auto wide = dtype == at::kDouble ? at::kDouble : at::kFloat;
        const at::Tensor logits = (3 * at::randn({3, 3, width})).to(dtype).narrow(1, 1, 2);
        logits[0][1].slice(0, 0, width / 2).fill_(-kInfinity);
        logits[1][0].fill_(-kInfinity);
        logits[1][1].add_(1e4);
        logits[2][0].fill_(std::nan(""));  // and ignored
        at::Tensor index = at::randint(-1, width + 10, {6, variant == 2 ? 300 : 1}, at::kLong);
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

TEST(CudaOnHost, Divergences) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (const auto dtype : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}) {
    for (const int64_t width : {0, 3, 4500}) {
      const at::Tensor logits = (3 * at::randn({4, width + 1})).to(dtype).slice(1, 1);
      const at::Tensor target = (3 * at::randn({4, width})).to(dtype);
      for (const at::Tensor& x : {logits, target}) x[0].slice(0, 0, width / 2).fill_(-kInfinity);
      target[1].fill_(-kInfinity);
      logits[2].add_(1e4);
      logits[3].slice(0, 0, 1).fill_(-kInfinity);  // which the target has: the gap is infinite
      expect_as_on_the_cpu([&] { return divergence_stats(logits, target, 0.7); });

      const at::Tensor stats = divergence_stats(logits, target, 0.7);
      const at::Tensor factors = at::rand({4, divergence::kFactors}, stats.options());
      factors.select(1, divergence::kShift).copy_(stats.select(1, divergence::kMax).clamp_min(0));
      factors.select(1, divergence::kTargetShift)
          .copy_(stats.select(1, divergence::kTargetMax).clamp_min(0));
      for (const int which : {0, 1}) {
        expect_as_on_the_cpu([&] {
          const at::NoGradGuard no_history;
          return divergence_gradients(logits, target, 0.7, factors, {which == 0, true})[which];
        });
      }
    }
  }
}

TEST(CudaOnHost, NormsRows) {
  for (const auto dtype : {at::kFloat, at::kDouble}) {
    for (const std::vector<int64_t>& shape :
         {std::vector<int64_t>{1, 1, 1}, {700, 3, 1}, {3, 2, 3001}, {2, 3, 0}}) {
      // A small spread about a large mean, which a plain sum of squares would lose.
      const at::Tensor x = at::randn(shape, dtype) + 1e4;
      const at::Tensor exact = x.to(at::kDouble);
      const auto [mean, variance] = on_the_device([&] { return row_moments(x); });
      EXPECT_TRUE(mean.allclose(row_moments(exact).first, 1e-12, 0)) << x.sizes();
      EXPECT_TRUE(variance.allclose(row_moments(exact).second, 1e-9, 0)) << x.sizes();

      const auto by_row = [&] { return at::randn({shape[1]}, dtype); };
      RowAffine affine{mean.to(dtype), by_row(), by_row()};
      expect_as_on_the_cpu([&] { return row_affine(x, affine); });
      affine.other = at::randn({shape[2], shape[1], shape[0]}, dtype).permute({2, 1, 0});
      affine.other_scale = by_row();
      expect_as_on_the_cpu([&] { return row_affine(x, affine); });
    }
  }
}

TEST(CudaOnHost, PackedWeights) {
  for (const auto& [weight, x] : packed_cases({1088}, {2})) {
    expect_as_on_the_cpu([&] { return unpack(weight, x.scalar_type()); });
    expect_as_on_the_cpu([&] { return packed_linear(x, weight, {}, false); });
  }
}

TEST(CudaOnHost, FingerprintsAreThoseOfTheAtenForm) {
  using enum at::ScalarType;
  const auto of = [](const at::Tensor& x) {
    return fingerprint_from(fingerprint_rows(x), outline_of(x));
  };
  for (const auto dtype : {Half, BFloat16, Float, Double, ComplexFloat, Bool, Short, Int, Long}) {
    for (const int64_t length : {1, 20001}) {
      const at::Tensor x = (9 * at::randn({length}, Double)).round().to(dtype);
      if (length > 1 && x.is_floating_point()) {
        x.slice(0, 0, 3).copy_(at::tensor({std::nan(""), -HUGE_VAL, HUGE_VAL}));
        x[9].fill_(dtype == Half ? -65504 : dtype == Double ? -1e308 : -3e38);
      }
      const Fingerprint ours = on_the_device([&] { return of(x); });
      EXPECT_EQ(ours.exact, of(x).exact) << dtype;
      EXPECT_LT(distance(ours.lanes, of(x).lanes), 1e-12) << dtype;
      if (length == 1) continue;
      const Fingerprint moved = of(x.roll(1));
      EXPECT_TRUE(ours.tolerance > 0 ? distance(ours.lanes, moved.lanes) > 0.1
                                     : ours.exact != moved.exact)
          << dtype;
    }
  }
}

}  // namespace
}  // namespace anyshard
