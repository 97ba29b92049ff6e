// Copies runs between a piece and a buffer, up to 16 bytes a thread.
#include "kernels/cuda/offsets.h"
#include "kernels/device_kernels.h"

namespace anyshard::cuda {
namespace {

template <class T>
struct Copy {
  Offsets<2> offsets;
  Address to;
  Address from;

  ANYSHARD_DEVICE void operator()(int64_t i) const {
    const auto at = offsets(i);
    at_offset<T>(to, at[0]) = at_offset<const T>(from, at[1]);
  }
};

}  // namespace

void copy(const at::TensorBase& to, const at::TensorBase& from) {
  Offsets<2> offsets;
  for (int64_t d = to.dim() - 1; d >= 0; --d)
    offsets.add(to.size(d), {byte_stride(to, d), byte_stride(from, d)});
  const int64_t item = offsets.widen(to.element_size(), 0, address_bits(to) | address_bits(from));
  with_item(item, [&](auto zero) {
    for_each_item(to, offsets.count(),
                  Copy<decltype(zero)>{offsets, address_of(to), address_of(from)});
  });
}

}  // namespace anyshard::cuda
