#include "kernels/decoding.h"

#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/ops/linear.h>
#include <sys/mman.h>

#include <set>
#include <span>

#include "kernels/dispatch.h"
#include "kernels/output.h"
#include "layout/shape.h"

namespace anyshard {
namespace {

// Rows of floats are padded with zeros to a multiple of this, so that a kernel may read or write a
// whole last step.
constexpr int64_t kWidestStep = 32;

// Calls `visit` with the address of the tensor's first element.
template <class Visit>
void with_elements(const at::Tensor& x, Visit visit) {
  switch (x.scalar_type()) {
    case at::kFloat:
      return visit(static_cast<const float*>(x.const_data_ptr()));
    case at::kBFloat16:
      return visit(static_cast<const at::BFloat16*>(x.const_data_ptr()));
    default:
      return visit(static_cast<const at::Half*>(x.const_data_ptr()));
  }
}

// Reads `count` elements along the last dimension of `x`, from the element `first` on.
void widen(const at::Tensor& x, int64_t first, int64_t count, float* to) {
  const int64_t step = x.size(-1) == 1 ? 0 : x.stride(-1);
  with_elements(x, [&](const auto* from) {
    if (step == 1) {
      std::copy_n(from + first, count, to);
      return;
    }
    for (int64_t i = 0; i < count; ++i) to[i] = from[first + (i * step)];
  });
}

void narrow(const float* from, int64_t count, const at::Tensor& out, int64_t first) {
  with_elements(out, [&]<class T>(const T*) {
    std::copy_n(from, count, static_cast<T*>(out.mutable_data_ptr()) + first);
  });
}

bool is_narrow(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf;
}

void check_alike(const char* name, std::initializer_list<const at::Tensor*> operands) {
  const at::ScalarType dtype = (*operands.begin())->scalar_type();
  for (const at::Tensor* x : operands) {
    TORCH_CHECK(is_narrow(dtype) && x->is_cpu() && x->scalar_type() == dtype, name,
                " takes CPU tensors of one dtype, which is float32, bfloat16 or float16");
  }
}

at::Tensor with_dense_rows(const at::Tensor& x) { return x.stride(-1) == 1 ? x : x.contiguous(); }

// Where a head's part of a tensor of (batch, heads, ...) starts. A length of 1 is broadcast.
int64_t start_of_head(const at::Tensor& x, int64_t sample, int64_t head) {
  return (x.size(0) == 1 ? 0 : sample * x.stride(0)) + (x.size(1) == 1 ? 0 : head * x.stride(1));
}

}  // namespace

at::Tensor linear_of_few(const at::Tensor& x, const std::vector<at::Tensor>& weights) {
  int64_t outputs = 0;
  for (const at::Tensor& weight : weights) {
    check_alike("linear_of_few", {&x, &weight});
    TORCH_CHECK(x.dim() == 2 && weight.dim() == 2 && x.size(1) == weight.size(1),
                "linear_of_few cannot multiply ", x.sizes(), " by a weight of ", weight.sizes());
    outputs += weight.size(0);
  }
  const int64_t inputs = x.size(0), width = x.size(1), padded = round_up(width, kWidestStep);
  at::Tensor result = new_output({inputs, outputs}, at::kFloat, at::kCPU);
  thread_local std::vector<float> wide;
  wide.assign(inputs * padded, 0);
  for (int64_t i = 0; i < inputs; ++i) widen(x, i * x.stride(0), width, wide.data() + (i * padded));
  // A token's weights would push everything else out of the caches, and all the code between two
  // products would then run cold. AMD's cores fetch past their caches at full speed. Others are not
  // known to.
  const bool is_passing = is_amd();
  auto* out = result.mutable_data_ptr<float>();
  for (const at::Tensor& weight : weights) {
    const at::Tensor rows = with_dense_rows(weight);
    const cpu::FewRows job{rows.scalar_type(),
                           rows.const_data_ptr(),
                           rows.stride(0),
                           width,
                           wide.data(),
                           padded,
                           inputs,
                           out,
                           outputs,
                           is_passing};
    at::parallel_for(
        0, rows.size(0), 1 + (kParallelGrain / (width + 1)),
        [&](int64_t begin, int64_t end) { vector_kernels().multiply_few_rows(job, begin, end); });
    out += rows.size(0);
  }
  return result;
}

at::Tensor linear_without_grad(const at::Tensor& x, const at::Tensor& weight,
                               const at::Tensor& bias) {
  constexpr int64_t kLeastWeights = int64_t{1} << 14;
  const auto suits = [&](const at::Tensor& each) {
    return each.is_cpu() && each.layout() == at::kStrided && !each.is_nested() &&
           each.scalar_type() == x.scalar_type() && is_plain(each);
  };
  const bool is_few =
      suits(x) && suits(weight) && is_narrow(x.scalar_type()) && weight.dim() == 2 &&
      weight.numel() >= kLeastWeights && x.dim() > 0 && x.size(-1) == weight.size(1) &&
      x.numel() <= kMostRows * weight.size(1) &&
      (!bias.defined() || (suits(bias) && bias.sizes() == weight.sizes().slice(0, 1)));
  if (!is_few) return at::linear(x, weight, bias);
  at::Tensor y = linear_of_few(x.view({-1, weight.size(1)}), {weight});
  if (bias.defined()) y.add_(bias);
  at::DimVector shape(x.sizes());
  shape.back() = weight.size(0);
  return y.to(x.scalar_type()).resize_(shape);
}

void use_huge_pages(const std::vector<at::Tensor>& tensors) {
  constexpr uintptr_t kPage = uintptr_t{2} << 20;
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack
  std::set<uintptr_t> pages;
  for (const at::Tensor& x : tensors) {
    if (!x.is_cpu() || !x.is_non_overlapping_and_dense()) continue;
    const auto begin = reinterpret_cast<uintptr_t>(x.const_data_ptr());
    for (uintptr_t at = begin - (begin % kPage); at < begin + x.nbytes(); at += kPage)
      pages.insert(at);
  }
  // It is only advice, and is refused before Linux 6.1 and for a page with a gap in it.
  for (const uintptr_t page : pages)
    madvise(reinterpret_cast<void*>(page), kPage, kCollapse);  // NOLINT(performance-no-int-to-ptr)
}

at::Tensor attention_of_one(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const std::optional<at::Tensor>& mask, double scale) {
  check_alike("attention_of_one", {&query, &key, &value});
  if (mask) check_alike("the mask of attention_of_one", {&*mask});
  const auto fits = [&] {
    if (query.dim() != 4 || key.dim() != 4 || value.dim() != 4) return false;
    const std::array scores{query.size(0), query.size(1), int64_t{1}, key.size(2)};
    return query.size(2) == 1 && query.size(0) == key.size(0) && query.size(3) == key.size(3) &&
           key.sizes().slice(0, 3) == value.sizes().slice(0, 3) && key.size(1) > 0 &&
           query.size(1) % key.size(1) == 0 &&
           (!mask || (mask->dim() == 4 && at::is_expandable_to(mask->sizes(), scores)));
  };
  TORCH_CHECK(fits(), "attention_of_one cannot take a query of ", query.sizes(), ", keys of ",
              key.sizes(), " and values of ", value.sizes(), ", or not with this mask");
  const at::Tensor keys = with_dense_rows(key), values = with_dense_rows(value);
  const int64_t heads = query.size(1), group = heads / keys.size(1), length = keys.size(2);
  const int64_t key_width = keys.size(3), value_width = values.size(3);
  at::Tensor result =
      new_output({query.size(0), heads, 1, value_width}, query.scalar_type(), at::kCPU);
  const auto attend = [&](int64_t begin, int64_t end) {
    thread_local std::vector<float> wide, scores, out;
    wide.assign(round_up(key_width, kWidestStep), 0);
    out.resize(round_up(value_width, kWidestStep));
    for (int64_t i = begin; i < end; ++i) {
      const int64_t sample = i / heads, head = i % heads;
      const auto rows_of = [&](const at::Tensor& x) {
        return static_cast<const std::byte*>(x.const_data_ptr()) +
               (start_of_head(x, sample, head / group) * x.element_size());
      };
      widen(query, start_of_head(query, sample, head), key_width, wide.data());
      scores.assign(length, 0);
      if (mask) widen(*mask, start_of_head(*mask, sample, head), length, scores.data());
      vector_kernels().attend_one_query(
          {query.scalar_type(), wide.data(), rows_of(keys), keys.stride(2), key_width,
           rows_of(values), values.stride(2), value_width, length, static_cast<float>(scale),
           scores.data(), out.data(), nullptr});
      narrow(out.data(), value_width, result, i * value_width);
    }
  };
  at::parallel_for(0, query.size(0) * heads, 1 + (kParallelGrain / ((length * key_width) + 1)),
                   attend);
  return result;
}

at::Tensor attention_over_slots(const at::Tensor& query, const at::Tensor& keys,
                                const at::Tensor& values, const at::Tensor& slots,
                                const std::vector<int64_t>& starts,
                                const std::vector<int64_t>& key_heads, double scale) {
  check_alike("attention_over_slots", {&query, &keys, &values});
  const auto all_below = [](std::span<const int64_t> numbers, int64_t end) {
    return std::ranges::all_of(numbers, [&](int64_t n) { return n >= 0 && n < end; });
  };
  const auto fits = [&] {
    if (query.dim() != 3 || keys.dim() != 3 || values.dim() != 3 || !slots.is_cpu()) return false;
    return is_plain(keys) && is_plain(values) && is_plain(slots) && query.size(2) == keys.size(2) &&
           keys.sizes().slice(0, 2) == values.sizes().slice(0, 2) &&
           std::ssize(starts) == query.size(0) + 1 && std::ranges::is_sorted(starts) &&
           std::ssize(key_heads) == query.size(1) && all_below(starts, slots.numel() + 1) &&
           all_below(key_heads, keys.size(1)) &&
           all_below({slots.const_data_ptr<int64_t>(), static_cast<size_t>(slots.numel())},
                     keys.size(0));
  };
  TORCH_CHECK(fits(), "attention_over_slots cannot take a query of ", query.sizes(), ", keys of ",
              keys.sizes(), " and values of ", values.sizes(), ", or not with these slots");
  const int64_t heads = query.size(1), key_width = keys.size(2), value_width = values.size(2);
  at::Tensor result =
      new_output({query.size(0), heads, value_width}, query.scalar_type(), at::kCPU);
  at::parallel_for(0, query.size(0) * heads, 1, [&](int64_t begin, int64_t end) {
    thread_local std::vector<float> wide, scores, out;
    wide.assign(round_up(key_width, kWidestStep), 0);
    out.resize(round_up(value_width, kWidestStep));
    for (int64_t i = begin; i < end; ++i) {
      const int64_t request = i / heads, head = i % heads;
      const int64_t length = starts[request + 1] - starts[request];
      const auto rows_of = [&](const at::Tensor& x) {
        return static_cast<const std::byte*>(x.const_data_ptr()) +
               (key_heads[head] * x.stride(1) * x.element_size());
      };
      widen(query, start_of_head(query, request, head), key_width, wide.data());
      scores.assign(length, 0);
      vector_kernels().attend_one_query(
          {query.scalar_type(), wide.data(), rows_of(keys), keys.stride(0), key_width,
           rows_of(values), values.stride(0), value_width, length, static_cast<float>(scale),
           scores.data(), out.data(), slots.const_data_ptr<int64_t>() + starts[request]});
      narrow(out.data(), value_width, result, i * value_width);
    }
  });
  return result;
}

}  // namespace anyshard
