#include "kernels/cpu/masked_gather_cpu.h"

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>

#include <array>
#include <atomic>
#include <cstring>

#include "kernels/dispatch.h"

namespace anyshard::cpu {
namespace {

// A lookup only moves its elements, so their size is all that it needs of the dtype.
template <size_t kSize>
using Item = std::array<std::byte, kSize>;

template <class Body>
void with_item(int64_t size, Body body) {
  if (size == 1) body(Item<1>{});
  if (size == 2) body(Item<2>{});
  if (size == 4) body(Item<4>{});
  if (size == 8) body(Item<8>{});
  if (size == 16) body(Item<16>{});
}

template <class Body>
void with_index(const at::TensorBase& index, Body body) {
  index.scalar_type() == at::kLong ? body(index.const_data_ptr<int64_t>())
                                   : body(index.const_data_ptr<int32_t>());
}

// Unsigned, so that one comparison with the shard's length rules out both sides.
uint64_t local_of(int64_t index, int64_t start) {
  return static_cast<uint64_t>(index) - static_cast<uint64_t>(start);
}

// Offsets or strides, in elements, in the three tensors of a lookup.
struct Place {
  int64_t index = 0;
  int64_t values = 0;
  int64_t shard = 0;
};

// The index's elements as lines along one dimension. The shard does not move along `dim`, where
// the index says where to go.
class Lines {
 public:
  Lines(const at::TensorBase& index, const at::TensorBase& values, const at::TensorBase& shard,
        int64_t dim, int64_t along) {
    for (int64_t d = 0; d < index.dim(); ++d) {
      const int64_t values_stride = values.dim() > 0 ? values.stride(d) : 0;
      const Place stride{index.stride(d), values_stride, d == dim ? 0 : shard.stride(d)};
      if (d == along) {
        length = index.size(d);
        step = stride;
      } else {
        count_ *= index.size(d);
        others_.emplace_back(index.size(d), stride);
      }
    }
  }

  template <class Visit>
  void for_each(Visit visit) const {
    at::parallel_for(0, count_, 1 + (kParallelGrain / length), [&](int64_t begin, int64_t end) {
      // Along the last of the other dimensions, the next line is one stride on.
      const auto [size, stride] = others_.empty() ? std::pair(int64_t{1}, Place()) : others_.back();
      for (int64_t line = begin; line < end;) {
        Place at = start_of(line);
        for (const int64_t stop = std::min(end, line - (line % size) + size); line < stop; ++line) {
          visit(at);
          at = {at.index + stride.index, at.values + stride.values, at.shard + stride.shard};
        }
      }
    });
  }

  int64_t length = 1;
  Place step;

 private:
  [[nodiscard]] Place start_of(int64_t line) const {
    Place place;
    for (auto d = std::ssize(others_) - 1; d >= 0; --d) {
      const auto& [size, stride] = others_[d];
      const int64_t i = d > 0 ? line % size : line;
      if (d > 0) line /= size;
      place.index += i * stride.index;
      place.values += i * stride.values;
      place.shard += i * stride.shard;
    }
    return place;
  }

  int64_t count_ = 1;
  c10::SmallVector<std::pair<int64_t, Place>, 6> others_;
};

}  // namespace

bool masked_gather(const at::TensorBase& result, const at::TensorBase& shard, int64_t dim,
                   const at::TensorBase& index, int64_t start) {
  int64_t along = index.dim() - 1;
  while (along > 0 && index.size(along) == 1) --along;
  const Lines lines(index, result, shard, dim, along);
  const int64_t item = shard.element_size();
  const auto table = reinterpret_cast<uintptr_t>(shard.const_data_ptr());
  const ShardLine line{static_cast<uint64_t>(lines.step.shard * item),
                       static_cast<uint64_t>(shard.stride(dim) * item),
                       static_cast<uint64_t>(start), static_cast<uint64_t>(shard.size(dim))};
  const GatherLine gather =
      vector_kernels().gather_line(item, lines.step.shard == 0 && shard.stride(dim) == 1);
  auto* out = static_cast<std::byte*>(result.mutable_data_ptr());
  const auto* indices = index.const_data_ptr<int64_t>();
  std::atomic<bool> negative = false;
  lines.for_each([&](Place at) {
    if (gather(out + (at.values * item), table + (at.shard * item), indices + at.index,
               lines.length, line)) {
      negative = true;
    }
  });
  return negative;
}

void masked_scatter_add(const at::TensorBase& shard, int64_t dim, const at::TensorBase& index,
                        const at::TensorBase& values, int64_t start) {
  // Only indices on one line along `dim` can collide, so threads need no atomics and the order of
  // the additions is fixed.
  const Lines lines(index, values, shard, dim, dim);
  const auto length = static_cast<uint64_t>(shard.size(dim));
  const int64_t stride = shard.stride(dim);
  AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES_AND2(
      at::kHalf, at::kBFloat16, shard.scalar_type(), "masked_scatter_add", [&] {
        auto* table = shard.mutable_data_ptr<scalar_t>();
        const auto* added = values.const_data_ptr<scalar_t>();
        with_index(index, [&](const auto* indices) {
          lines.for_each([&](Place at) {
            for (int64_t i = 0; i < lines.length; ++i) {
              const uint64_t local = local_of(indices[at.index + (i * lines.step.index)], start);
              if (local >= length) continue;
              table[at.shard + (local * stride)] += added[at.values + (i * lines.step.values)];
            }
          });
        });
      });
}

bool masked_embedding(const at::TensorBase& result, const at::TensorBase& index,
                      const at::TensorBase& weight, int64_t start, int64_t skip) {
  const auto* indices = index.const_data_ptr<int64_t>();
  const auto rows = static_cast<uint64_t>(weight.size(0));
  const int64_t width = weight.size(1);
  with_item(weight.element_size(), [&]<class T>(T) {
    if (width == 0) return;
    const auto* table = static_cast<const T*>(weight.const_data_ptr());
    auto* out = static_cast<T*>(result.mutable_data_ptr());
    const int64_t row_stride = weight.stride(0);
    const int64_t stride = weight.stride(1);
    at::parallel_for(0, index.numel(), 1 + (kParallelGrain / width), [&](int64_t i, int64_t end) {
      for (; i < end; ++i) {
        const uint64_t local = local_of(indices[i], start);
        T* to = out + (i * width);
        if (local >= rows || indices[i] == skip) {
          std::memset(to, 0, width * sizeof(T));
        } else if (stride == 1) {
          std::memcpy(to, table + (local * row_stride), width * sizeof(T));
        } else {
          for (int64_t c = 0; c < width; ++c) to[c] = table[(local * row_stride) + (c * stride)];
        }
      }
    });
  });
  return std::any_of(indices, indices + index.numel(), [](int64_t i) { return i < 0; });
}

void masked_embedding_add(const at::TensorBase& weight, const at::TensorBase& index,
                          const at::TensorBase& values, int64_t start, int64_t skip) {
  const auto* indices = index.const_data_ptr<int64_t>();
  const int64_t count = index.numel();
  const int64_t width = weight.size(1);
  const int64_t row_stride = values.stride(0);
  const int64_t stride = values.stride(1);
  const int64_t grain = count * width < kParallelGrain ? weight.size(0) : 1;
  AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES_AND2(
      at::kHalf, at::kBFloat16, weight.scalar_type(), "masked_embedding_add", [&] {
        auto* table = weight.mutable_data_ptr<scalar_t>();
        const auto* added = values.const_data_ptr<scalar_t>();
        // Each thread owns some of the table's rows, so the order of the additions is fixed.
        at::parallel_for(0, weight.size(0), grain, [&](uint64_t begin, uint64_t end) {
          for (int64_t i = 0; i < count; ++i) {
            const uint64_t local = local_of(indices[i], start);
            if (local < begin || local >= end || indices[i] == skip) continue;
            scalar_t* to = table + (local * width);
            const scalar_t* from = added + (i * row_stride);
            for (int64_t c = 0; c < width; ++c) to[c] += from[c * stride];
          }
        });
      });
}

}  // namespace anyshard::cpu
