// Masked gather and embedding, and their adjoints.
#include <ATen/OpMathType.h>

#include "kernels/cuda/offsets.h"
#include "kernels/device_kernels.h"

namespace anyshard::cuda {
namespace {

// Which indices are this rank's, and where they lie in the shard.
struct Ownership {
  int64_t start;
  int64_t length;
  int64_t stride;
  int64_t skip;

  explicit Ownership(const Lookup& lookup)
      : start(lookup.start),
        length(lookup.shard.size(lookup.dim)),
        stride(byte_stride(lookup.shard, lookup.dim)),
        skip(lookup.skip) {}

  // The offset along `dim`, or -1 where another rank owns the index.
  [[nodiscard]] ANYSHARD_DEVICE int64_t offset_of(int64_t global) const {
    ANYSHARD_ASSERT(global >= 0 && "anyshard: indices are global and start at 0");
    const bool ours = global >= start && global - start < length && global != skip;
    return ours ? (global - start) * stride : -1;
  }
};

struct Addresses {
  Address index;
  Address values;
  Address shard;
  Ownership owned;

  explicit Addresses(const Lookup& lookup)
      : index(address_of(lookup.index)),
        values(address_of(lookup.values)),
        shard(address_of(lookup.shard)),
        owned(lookup) {}
};

// For one thread an element.
struct Places : Addresses {
  Offsets<3> offsets;  // in the index, the values and the shard

  explicit Places(const Lookup& lookup) : Addresses(lookup) {
    // The shard does not move along `dim`, where the index says where to go.
    for (int64_t d = lookup.index.dim() - 1; d >= 0; --d) {
      offsets.add(lookup.index.size(d),
                  {byte_stride(lookup.index, d), byte_stride(lookup.values, d),
                   d == lookup.dim ? 0 : byte_stride(lookup.shard, d)});
    }
  }
};

template <class T>
struct Gather : Places {
  ANYSHARD_DEVICE void operator()(int64_t i) const {
    const auto at = offsets(i);
    const int64_t from = owned.offset_of(at_offset<const int64_t>(index, at[0]));
    at_offset<T>(values, at[1]) = from < 0 ? T{} : at_offset<const T>(shard, at[2] + from);
  }
};

template <class T>
struct ScatterAdd : Places {
  ANYSHARD_DEVICE void operator()(int64_t i) const {
    const auto at = offsets(i);
    const int64_t to = owned.offset_of(at_offset<const int64_t>(index, at[0]));
    if (to >= 0)
      add_atomically(&at_offset<T>(shard, at[2] + to), at_offset<const T>(values, at[1]));
  }
};

// Equal indices on a line along `dim` are neighbours, and the thread of the first adds them up. One
// index may fill the line, as padding does. So the line is cut every kStretch entries, and an
// earlier launch sums what continues past each cut into a carry.
template <class T>
struct SortedAdd : Addresses {
  using Wide = at::opmath_type<T>;
  enum Operand : uint8_t { kIndex, kValues, kShard, kCarries, kPosition, kOperands };
  using At = typename Offsets<kOperands>::Bytes;

  Offsets<kOperands> offsets;  // of the line's start, and then the thread's position on the line
  At step{};                   // along the line
  Address order;
  Address carries;
  int64_t line;
  bool makes_carries;

  SortedAdd(const Lookup& lookup, const at::TensorBase& order, const at::TensorBase& carries,
            bool makes_carries)
      : Addresses(lookup),
        order(address_of(order)),
        carries(address_of(carries)),
        line(lookup.index.size(lookup.dim)),
        makes_carries(makes_carries) {
    for (int64_t d = lookup.index.dim() - 1; d >= 0; --d) {
      const At strides{byte_stride(lookup.index, d), byte_stride(lookup.values, d),
                       byte_stride(lookup.shard, d), byte_stride(carries, d), 0};
      if (d == lookup.dim) step = strides;
      offsets.add((makes_carries ? carries : lookup.index).size(d),
                  d == lookup.dim ? At{0, 0, 0, 0, makes_carries ? kStretch : 1} : strides);
    }
  }

  [[nodiscard]] ANYSHARD_DEVICE int64_t entry(Address base, const At& at, int64_t i) const {
    return at_offset<const int64_t>(base, at[kIndex] + (i * step[kIndex]));
  }

  [[nodiscard]] ANYSHARD_DEVICE Wide& carry(const At& at, int64_t cut) const {
    return at_offset<Wide>(carries, at[kCarries] + (cut / kStretch * step[kCarries]));
  }

  ANYSHARD_DEVICE void operator()(int64_t item) const {
    const At at = offsets(item);
    const int64_t first = at[kPosition];
    const int64_t global = entry(index, at, first);
    const int64_t to = owned.offset_of(global);
    const bool continues = first > 0 && entry(index, at, first - 1) == global;
    if (to < 0 || continues != makes_carries) return;
    const auto is_ours = [&](int64_t i) { return i < line && entry(index, at, i) == global; };
    int64_t cut = ((first / kStretch) + 1) * kStretch;
    Wide sum = 0;
    for (int64_t i = first; i < cut && is_ours(i); ++i) {
      sum += at_offset<const T>(values, at[kValues] + (entry(order, at, i) * step[kValues]));
    }
    if (makes_carries) {
      carry(at, first) = sum;
      return;
    }
    for (; is_ours(cut); cut += kStretch) sum += carry(at, cut);
    at_offset<T>(shard, at[kShard] + to) = static_cast<T>(sum);
  }
};

}  // namespace

void masked_gather(const Lookup& lookup) {
  Places places(lookup);
  const int64_t item = places.offsets.widen(
      lookup.shard.element_size(), 1,
      address_bits(lookup.values) | address_bits(lookup.shard) | places.owned.stride);
  with_item(item, [&](auto zero) {
    for_each_item(lookup.shard, places.offsets.count(), Gather<decltype(zero)>{places});
  });
}

void masked_scatter_add(const Lookup& lookup) {
  const Places places(lookup);
  with_wide(lookup.shard, [&](auto zero) {
    for_each_item(lookup.shard, places.offsets.count(), ScatterAdd<decltype(zero)>{places});
  });
}

void masked_sorted_add(const Lookup& lookup, const at::TensorBase& order,
                       const at::TensorBase& carries) {
  with_floating(lookup.shard.scalar_type(), [&](auto zero) {
    for (const bool makes_carries : {true, false}) {
      if (makes_carries && carries.size(lookup.dim) == 1) continue;
      const SortedAdd<decltype(zero)> body(lookup, order, carries, makes_carries);
      for_each_item(lookup.shard, body.offsets.count(), body);
    }
  });
}

}  // namespace anyshard::cuda
