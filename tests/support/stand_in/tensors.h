// The operators that make, view, resize and copy tensors.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "device.h"

namespace stand_in {

template <class T>
using Maybe = std::optional<T>;

inline at::Tensor empty(at::IntArrayRef shape, Maybe<at::ScalarType> dtype, Maybe<at::Layout>,
                        Maybe<at::Device> device, Maybe<bool>, Maybe<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard on(device);
  return at::detail::empty_generic(shape, &DeviceMemory::instance(),
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides,
                                Maybe<at::ScalarType> dtype, Maybe<at::Layout> = {},
                                Maybe<at::Device> device = {}, Maybe<bool> = {}) {
  const c10::OptionalDeviceGuard on(device);
  return at::detail::empty_strided_generic(shape, strides, &DeviceMemory::instance(),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

inline size_t bytes_reached(const at::Tensor& x, int64_t offset) {
  return at::detail::computeStorageNbytes(x.sizes(), x.strides(), x.itemsize(), offset);
}

inline void make_room(const at::Tensor& x) {
  const size_t bytes = bytes_reached(x, x.storage_offset());
  if (bytes > x.storage().nbytes()) resize_storage(x.storage(), bytes);
}

inline const at::Tensor& resize(const at::Tensor& x, at::IntArrayRef shape,
                                Maybe<at::MemoryFormat> format) {
  if (x.sizes() != shape) x.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  if (format) x.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  make_room(x);
  return x;
}

inline at::Tensor& set(at::Tensor& x, c10::Storage storage, int64_t offset, at::IntArrayRef shape,
                       at::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == x.device(), "Attempted to set the storage of a tensor on device ",
              x.device(), " to a storage on different device ", storage.device());
  c10::TensorImpl& impl = *x.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(std::move(storage));
  impl.set_storage_offset(offset);
  strides.empty() ? impl.set_sizes_contiguous(shape) : impl.set_sizes_and_strides(shape, strides);
  make_room(x);
  return x;
}

// As with CUDA, the host waits unless the copy is `non_blocking`, and even then where it lands in
// pageable memory. From pageable memory it takes the bytes at once.
inline at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const AsKernel as_kernel;
  at::assert_no_internal_overlap(to);
  at::assert_no_partial_overlap(to, from);
  const at::Tensor source = from.expand_as(to);
  if (to.numel() == 0) return to;
  before_writing(to);
  Queue& queue = current_queue((from.is_cpu() ? to : from).device());
  if (!from.is_cpu() && !to.is_cpu()) {
    Queue& of_target = current_queue(to.device());
    queue.follow(of_target.end());
    queue.launch([a = as_on_device(to), b = as_on_device(source)] { a.copy_(b); });
    of_target.follow(queue.end());
    return to;
  }
  const auto pinned = PinnedMemory::block_at((from.is_cpu() ? from : to).storage().data());
  const at::Tensor seen = as_on_device(source);
  queue.launch([pinned, a = as_on_device(to), b = from.is_cpu() && !pinned ? seen.clone() : seen] {
    a.copy_(b);
  });
  if (!non_blocking || (to.is_cpu() && !pinned)) host_wait(queue.end());
  return to;
}

// `x.data = y` moves a tensor between the CPU and CUDA, and torch lists only its own devices.
inline bool can_swap_data(const at::Tensor& x, const at::Tensor& y) {
  return x.layout() == y.layout() && x.is_meta() == y.is_meta();
}

inline void register_tensors(torch::Library& aten) {
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("resize_", resize);
  aten.impl("_copy_from", copy);
  aten.impl("as_strided", at::native::as_strided_tensorimpl);
  aten.impl("view", at::native::view);
  aten.impl("_reshape_alias", at::native::_reshape_alias);
  aten.impl("unfold", at::native::unfold);
  aten.impl("view_as_real", at::native::view_as_real);
  aten.impl("view_as_complex", at::native::view_as_complex);
  aten.impl("is_set_to", at::native::is_set_to);
  aten.impl("set_.source_Storage_storage_offset", set);
  aten.impl("set_.source_Storage", [](at::Tensor& x, c10::Storage storage) -> at::Tensor& {
    return set(x, storage, 0, static_cast<int64_t>(storage.nbytes() / x.itemsize()), {});
  });
  aten.impl("set_.source_Tensor", [](at::Tensor& x, const at::Tensor& y) -> at::Tensor& {
    return set(x, y.storage(), y.storage_offset(), y.sizes().vec(), y.strides().vec());
  });
  aten.impl("set_", [](at::Tensor& x) -> at::Tensor& {
    return set(x, x.new_empty({0}).storage(), 0, {0}, {});
  });
  aten.impl("record_stream", [](at::Tensor& x, c10::Stream stream) {
    DeviceMemory::instance().recordStream(x.storage().data_ptr(), stream);
  });
  aten.impl("_has_compatible_shallow_copy_type", can_swap_data);
  // The CPU's kernel would draw from the CPU's generator.
  aten.impl("native_dropout", [](const at::Tensor& x, double p, Maybe<bool> trains) {
    if (trains == false) p = 0;
    const at::Tensor kept = x.new_empty(x.sizes(), at::kBool).bernoulli_(1 - p);
    return std::tuple(x.mul(kept).mul_(p < 1 ? 1 / (1 - p) : 0), kept);
  });
}

}  // namespace stand_in
