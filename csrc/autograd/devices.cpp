#include "autograd/devices.h"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "comm/handshake/agreement.h"
#include "kernels/output.h"
#include "layout/wording.h"

namespace anyshard::devices {
namespace {

void order_after(const c10::Stream& later, const c10::Stream& earlier) {
  c10::Event event(earlier.device_type());
  event.record(earlier);
  event.block(later);
}

// A copy to the host is finished when it returns, since the caller may read it at once.
void copy_between(const at::Tensor& to, const at::Tensor& from) {
  to.copy_(from, /*non_blocking=*/!to.is_cpu() && !from.is_cpu());
}

// `to` was allocated for its device's current stream, and `from` may have been written on it. So
// `stream` starts after that one, and the caller makes that one wait for `stream` in turn.
void copy_on(const c10::Stream& stream, const at::Tensor& to, const at::Tensor& from) {
  order_after(stream, c10::impl::VirtualGuardImpl(stream.device_type()).getStream(stream.device()));
  const c10::StreamGuard guard(stream);
  to.copy_(from, /*non_blocking=*/true);
}

std::string shape_text(const at::Tensor& tensor) { return tuple_text(tensor.sizes().vec()); }

void check_joinable(const Tensors& tensors, int64_t dim) {
  const at::Tensor& first = tensors[0];
  for (size_t i = 1; i < tensors.size(); ++i) {
    const at::Tensor& other = tensors[i];
    TORCH_CHECK_VALUE(other.scalar_type() == first.scalar_type(),
                      "gather needs one dtype, but tensor 0 is ",
                      dtype_text(static_cast<int8_t>(first.scalar_type())), " and tensor ", i,
                      " is ", dtype_text(static_cast<int8_t>(other.scalar_type())));
    bool fits = other.dim() == first.dim();
    for (int64_t d = 0; fits && d < first.dim(); ++d)
      fits = d == dim || other.size(d) == first.size(d);
    TORCH_CHECK_VALUE(fits, "gather along dim ", dim,
                      " needs the other dimensions to agree, but tensor 0 has shape ",
                      shape_text(first), " and tensor ", i, " has ", shape_text(other));
  }
}

}  // namespace

Tensors scatter(const at::Tensor& x, const std::vector<at::Device>& devices,
                const std::optional<Sizes>& sizes, int64_t dim,
                const std::vector<std::optional<c10::Stream>>& streams) {
  TORCH_CHECK_VALUE(!devices.empty(), "scatter needs at least one device, but the list is empty");
  dim = wrap_dim(dim, x.dim());
  const Sizes lengths = sizes ? *sizes : chunk_sizes(x.size(dim), std::ssize(devices));
  TORCH_CHECK_VALUE(lengths.size() == devices.size(), "sizes has ", lengths.size(),
                    " entries, but there are ", devices.size(), " devices");
  TORCH_CHECK_VALUE(std::ranges::min(lengths) >= 0, "sizes must not be negative, but is ",
                    tuple_text(lengths));
  TORCH_CHECK_VALUE(sum(lengths) == x.size(dim), "sizes ", tuple_text(lengths), " add up to ",
                    sum(lengths), ", but dim ", dim, " has length ", x.size(dim));
  const Tensors parts = x.detach().split_with_sizes(lengths, dim);
  Tensors pieces;
  for (size_t i = 0; i < parts.size(); ++i) {
    pieces.push_back(new_output(parts[i].sizes(), x.scalar_type(), devices[i]));
    if (i < streams.size() && streams[i]) {
      TORCH_CHECK_VALUE(streams[i]->device() == pieces[i].device(), "stream ", i, " is on ",
                        streams[i]->device(), ", but device ", i, " is ", pieces[i].device());
    }
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    const bool side = i < streams.size() && streams[i];
    side ? copy_on(*streams[i], pieces[i], parts[i]) : copy_between(pieces[i], parts[i]);
  }
  for (const auto& stream : streams) {
    if (!stream) continue;
    const c10::impl::VirtualGuardImpl impl(stream->device_type());
    order_after(impl.getStream(stream->device()), *stream);
  }
  if (wants_grad(x)) {
    const auto backward = [device = x.device(), dim](const Tensors& grads, const Tensors&) {
      return Tensors{gather(grads, device, dim)};
    };
    record(x, pieces, {"anyshard::devices_scatter_backward", backward});
  }
  return pieces;
}

at::Tensor gather(const Tensors& tensors, at::Device device, int64_t dim) {
  TORCH_CHECK_VALUE(!tensors.empty(), "gather needs at least one tensor, but the list is empty");
  const bool scalars = tensors[0].dim() == 0;
  dim = wrap_dim(dim, scalars ? 1 : tensors[0].dim());
  check_joinable(tensors, dim);
  Sizes lengths;
  std::vector<at::Device> origins;
  for (const at::Tensor& tensor : tensors) {
    lengths.push_back(scalars ? 1 : tensor.size(dim));
    origins.push_back(tensor.device());
  }
  Shape shape = scalars ? Shape(1) : tensors[0].sizes().vec();
  shape[dim] = sum(lengths);
  at::Tensor whole = new_output(shape, tensors[0].scalar_type(), device);
  const Tensors parts = whole.split_with_sizes(lengths, dim);
  for (size_t i = 0; i < parts.size(); ++i) copy_between(parts[i], tensors[i].detach());
  if (std::ranges::any_of(tensors, wants_grad)) {
    const auto backward = [=](const Tensors& grads, const Tensors&) {
      Tensors pieces = scatter(grads[0], origins, lengths, dim, {});
      for (at::Tensor& piece : pieces) piece = scalars ? piece.squeeze(0) : piece;
      return pieces;
    };
    record(tensors, whole, {"anyshard::devices_gather_backward", backward});
  }
  return whole;
}

}  // namespace anyshard::devices
