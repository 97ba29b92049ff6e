#include "kernels/copy.h"

#include <ATen/ops/empty.h>

#include "kernels/cpu/copy_cpu.h"
#include "kernels/dispatch.h"

namespace anyshard {
namespace {

// Calls move(the block's bytes in every interval, the same bytes in `packed`), both as matrices.
template <class Move>
void for_each_column(const Region& region, const at::Tensor& packed, Move move) {
  const Blocks& blocks = region.blocks;
  const at::Tensor bytes =
      byte_view(*region.tensor, 0, static_cast<int64_t>(region.tensor->nbytes()));
  const at::Tensor rows = packed.view({blocks.count, blocks.step()});
  int64_t done = 0;
  const auto column = [&](const Block& block) {
    move(bytes.as_strided({blocks.count, block.length}, {blocks.interval, 1},
                          bytes.storage_offset() + block.offset),
         rows.narrow(1, done, block.length));
    done += block.length;
  };
  column(blocks.first);
  for (const Block& block : blocks.more) column(block);
}

void copy_columns(const Region& to, const Region& from) {
  const int64_t bytes = from.size();
  if (to.blocks.contiguous() && from.blocks.contiguous() &&
      to.data + to.blocks.first.offset == from.data + from.blocks.first.offset) {
    return;  // a rank's own part of an all-reduce is in place already
  }
  at::Tensor packed;
  if (from.blocks.contiguous()) {
    packed = bytes_of(from);
  } else {
    packed = at::empty({bytes}, from.tensor->options().dtype(at::kByte));
    for_each_column(from, packed,
                    [](const auto& there, const auto& here) { copy_on_device(here, there); });
  }
  for_each_column(to, packed,
                  [](const auto& there, const auto& here) { copy_on_device(there, here); });
}

}  // namespace

Region region_of(const at::Tensor& tensor, Blocks blocks) {
  // NOLINTNEXTLINE(*-const-cast): the mutable pointer would copy a copy-on-write input
  auto* data = const_cast<void*>(tensor.const_data_ptr());
  return {static_cast<std::byte*>(data), std::move(blocks), &tensor};
}

Region region_of(const at::Tensor& tensor) {
  return region_of(tensor, Blocks::range(0, tensor.numel() * tensor.element_size()));
}

at::Tensor byte_view(const at::Tensor& tensor, int64_t offset, int64_t bytes) {
  at::Tensor view = at::empty({0}, tensor.options().dtype(at::kByte));
  if (bytes == 0) return view;
  const int64_t start = (tensor.storage_offset() * tensor.element_size()) + offset;
  return view.set_(tensor.storage(), start, {bytes}, {1});
}

at::Tensor bytes_of(const Region& region) {
  return byte_view(*region.tensor, region.blocks.first.offset, region.size());
}

at::Tensor joined_view(std::span<const Region> regions) {
  const Region* first = nullptr;
  int64_t end = 0;
  for (const Region& region : regions) {
    if (region.size() == 0) continue;
    if (first == nullptr) {
      first = &region;
      end = region.blocks.first.offset;
    }
    if (!region.blocks.contiguous() || region.tensor != first->tensor ||
        region.blocks.first.offset != end) {
      return {};
    }
    end += region.size();
  }
  if (first == nullptr) return {};
  return byte_view(*first->tensor, first->blocks.first.offset, end - first->blocks.first.offset);
}

void copy(const Region& to, const Region& from) {
  const int64_t bytes = from.size();
  if (bytes == 0) return;
  if (has_cpu_kernels(*from.tensor)) {
    cpu::copy(to.data, to.blocks, from.data, from.blocks, 0, bytes);
  } else {
    copy_columns(to, from);
  }
}

void copy_on_device(const at::Tensor& to, const at::Tensor& from) {
  const DeviceKernels* device = device_kernels(to);
  if (device != nullptr && to.device() == from.device()) {
    device->copy(to, from);
  } else {
    to.copy_(from);
  }
}

at::Tensor materialized(const at::Tensor& tensor) {
  if (tensor._is_zerotensor()) return tensor.clone();
  if (tensor.is_conj() || tensor.is_neg()) return tensor.resolve_conj().resolve_neg();
  return tensor;
}

}  // namespace anyshard
