// The forms in row_totals.cpp, with one thread for each row.
#include "kernels/cuda/arithmetic.h"
#include "kernels/cuda/offsets.h"
#include "kernels/device_kernels.h"

namespace anyshard::cuda {
namespace {

template <class T>
struct Wanted {
  const int64_t* index;
  int64_t picks;
  T scale;
  bool entropy;
  bool weighted;

  explicit Wanted(const RowRequest& request)
      : index(static_cast<const int64_t*>(request.index.const_data_ptr())),
        picks(request.index.size(1)),
        scale(static_cast<T>(request.options.scale)),
        entropy(request.options.entropy),
        weighted(request.weighted) {}
};

template <class T>
struct RowTotals {
  Wanted<T> wanted;
  const T* stats;
  int64_t ranks;
  int64_t rows;
  std::array<T*, kTotals> totals;

  ANYSHARD_DEVICE void operator()(int64_t row) const {
    const auto [index, picks, scale, entropy, weighted] = wanted;
    const auto of = [&](int64_t rank) {
      return stats + (((rank * rows) + row) * (kStats + wanted.picks));
    };
    T max = of(0)[kMax];
    for (int64_t rank = 1; rank < ranks; ++rank) max = greater(max, of(rank)[kMax]);
    T sum = 0, moment = 0, weighted_logs = 0, all_weight = 0;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const T* own = of(rank);
      T gap = (own[kMax] - max) * scale;
      const T share = std::exp(gap);
      if (std::isinf(gap)) gap = 0;  // 0 * -inf is NaN
      sum += own[kSum] * share;
      moment += share * (own[kMoment] + (bounded_below(gap) * own[kSum]));
      weighted_logs += own[kWeighted] + (gap * own[kWeightSum]);
      all_weight += own[kWeightSum];
    }
    const T log_sum = std::log(sum);
    totals[kLse][row] = (max * scale) + log_sum;
    totals[kEntropy][row] = entropy ? log_sum - (moment / sum) : 0;
    totals[kWeightedLogs][row] = weighted ? weighted_logs - (all_weight * log_sum) : 0;
    totals[kRowMax][row] = max;
    totals[kLogSum][row] = log_sum;
    totals[kAllWeight][row] = all_weight;
    for (int64_t j = 0; j < picks; ++j) {
      T picked = 0;
      for (int64_t rank = 0; rank < ranks; ++rank) picked += of(rank)[kStats + j];
      const int64_t at = (row * picks) + j;
      totals[kPicked][at] = index[at] < 0 ? 0 : ((picked - max) * scale) - log_sum;
    }
  }
};

template <class T>
struct RowFactors {
  Wanted<T> wanted;
  std::array<const T*, 4> kept;
  std::array<const T*, 4> grads;
  T* factors;

  ANYSHARD_DEVICE void operator()(int64_t row) const {
    const auto [index, picks, scale, entropy, weighted] = wanted;
    const T row_entropy = kept[0][row], max = kept[1][row], log_sum = kept[2][row];
    T* out = factors + (row * (kFactors + picks));
    T of_p = grads[kLse][row];
    for (int64_t j = 0; j < picks; ++j) {
      const int64_t at = (row * picks) + j;
      const T of_pick = index[at] < 0 ? 0 : grads[kPicked][at];
      out[kFactors + j] = of_pick * scale;
      of_p -= of_pick;
    }
    if (entropy) of_p += grads[kEntropy][row] * (log_sum - row_entropy);
    if (weighted) of_p -= grads[kWeightedLogs][row] * kept[3][row];
    const T per_sum = std::exp(-log_sum);
    out[kShift] = max;
    out[kOfExp] = of_p * per_sum * scale;
    out[kOfExpMoment] = -grads[kEntropy][row] * per_sum * scale;
    out[kOfWeight] = grads[kWeightedLogs][row] * scale;
  }
};

template <class T, size_t N>
std::array<T*, N> pointers(const std::array<at::TensorBase, N>& tensors) {
  std::array<T*, N> result{};
  for (size_t i = 0; i < N; ++i) {
    if constexpr (std::is_const_v<T>) {
      result[i] = tensors[i].template const_data_ptr<std::remove_const_t<T>>();
    } else {
      result[i] = tensors[i].template mutable_data_ptr<T>();
    }
  }
  return result;
}

}  // namespace

void row_totals(const RowRequest& request, const at::TensorBase& stats,
                const std::array<at::TensorBase, kTotals>& totals) {
  with_wide(stats, [&](auto zero) {
    using T = decltype(zero);
    for_each_item(stats, stats.size(1),
                  RowTotals<T>{Wanted<T>(request), stats.const_data_ptr<T>(), stats.size(0),
                               stats.size(1), pointers<T>(totals)});
  });
}

void row_factors(const RowRequest& request, const std::array<at::TensorBase, 4>& kept,
                 const std::array<at::TensorBase, 4>& grads, const at::TensorBase& factors) {
  with_wide(factors, [&](auto zero) {
    using T = decltype(zero);
    for_each_item(factors, factors.size(0),
                  RowFactors<T>{Wanted<T>(request), pointers<const T>(kept),
                                pointers<const T>(grads), factors.mutable_data_ptr<T>()});
  });
}

}  // namespace anyshard::cuda
