// Masked gather and embedding, and their adjoints.
#include "kernels/cuda/offsets.h"
#include "kernels/device_kernels.h"

namespace anyshard::cuda {
namespace {

// The shard does not move along `dim`, where the index says where to go.
Offsets<3>::Bytes strides_along(const Lookup& lookup, int64_t d) {
  return {byte_stride(lookup.index, d), byte_stride(lookup.values, d),
          d == lookup.dim ? 0 : byte_stride(lookup.shard, d)};
}

struct Places {
  Offsets<3> offsets;  // in the index, the values and the shard
  uintptr_t index;
  uintptr_t values;
  uintptr_t shard;
  int64_t start;
  int64_t length;
  int64_t stride;
  int64_t skip;

  Places(const Lookup& lookup, int64_t without_dim)
      : index(address_of(lookup.index)),
        values(address_of(lookup.values)),
        shard(address_of(lookup.shard)),
        start(lookup.start),
        length(lookup.shard.size(lookup.dim)),
        stride(byte_stride(lookup.shard, lookup.dim)),
        skip(lookup.skip) {
    for (int64_t d = lookup.index.dim() - 1; d >= 0; --d) {
      if (d != without_dim) offsets.add(lookup.index.size(d), strides_along(lookup, d));
    }
  }

  // The offset in the shard, or -1 where another rank owns the index.
  [[nodiscard]] ANYSHARD_DEVICE int64_t owned(const Offsets<3>::Bytes& at) const {
    const int64_t global = at_offset<const int64_t>(index, at[0]);
    ANYSHARD_ASSERT(global >= 0 && "anyshard: indices are global and start at 0");
    const bool ours = global >= start && global - start < length && global != skip;
    return ours ? at[2] + ((global - start) * stride) : -1;
  }
};

template <class T>
struct Gather {
  Places places;

  ANYSHARD_DEVICE void operator()(int64_t i) const {
    const auto at = places.offsets(i);
    const int64_t from = places.owned(at);
    at_offset<T>(places.values, at[1]) = from < 0 ? T{} : at_offset<const T>(places.shard, from);
  }
};

// Only indices on one line along `dim` can collide. So a thread either takes one element and adds
// atomically, or takes a whole line in order, which is deterministic.
template <class T>
struct ScatterAdd {
  Places places;
  int parts;  // 2 for a complex number
  bool atomic;
  int64_t line;
  Offsets<3>::Bytes step;

  ANYSHARD_DEVICE void operator()(int64_t i) const {
    auto at = places.offsets(i);
    for (int64_t done = 0; done < line; ++done, at[0] += step[0], at[1] += step[1]) {
      const int64_t to = places.owned(at);
      for (int part = 0; to >= 0 && part < parts; ++part) {
        T* sum = &at_offset<T>(places.shard, to) + part;
        const T value = (&at_offset<const T>(places.values, at[1]))[part];
        if (atomic) {
          add_atomically(sum, value);
        } else {
          *sum += value;
        }
      }
    }
  }
};

template <class T>
void scatter_add(const Lookup& lookup, bool deterministic) {
  const Places places(lookup, deterministic ? lookup.dim : -1);
  const int64_t line = deterministic ? lookup.index.size(lookup.dim) : 1;
  for_each_item(lookup.shard, places.offsets.count(),
                ScatterAdd<T>{places, lookup.shard.is_complex() ? 2 : 1, !deterministic, line,
                              strides_along(lookup, lookup.dim)});
}

}  // namespace

void masked_gather(const Lookup& lookup) {
  Places places(lookup, -1);
  const int64_t item = places.offsets.widen(lookup.shard.element_size(), 1,
                                            places.values | places.shard | places.stride);
  with_item(item, [&](auto zero) {
    for_each_item(lookup.shard, places.offsets.count(), Gather<decltype(zero)>{places});
  });
}

void masked_scatter_add(const Lookup& lookup, bool deterministic) {
  switch (c10::toRealValueType(lookup.shard.scalar_type())) {
    case at::kFloat:
      return scatter_add<float>(lookup, deterministic);
    case at::kDouble:
      return scatter_add<double>(lookup, deterministic);
    case at::kHalf:
      return scatter_add<at::Half>(lookup, deterministic);
    case at::kBFloat16:
      return scatter_add<at::BFloat16>(lookup, deterministic);
    default:
      TORCH_CHECK(false, "masked_scatter_add is not implemented for ", lookup.shard.scalar_type());
  }
}

}  // namespace anyshard::cuda
