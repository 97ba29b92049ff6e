// Scatter and gather between the devices of one process. Each is the other's backward.
#pragma once

#include <c10/core/Stream.h>

#include "autograd/node.h"
#include "layout/shape.h"

namespace anyshard::devices {

// `streams` is empty, or has an entry for each device.
Tensors scatter(const at::Tensor& x, const std::vector<at::Device>& devices,
                const std::optional<Sizes>& sizes, int64_t dim,
                const std::vector<std::optional<c10::Stream>>& streams);

at::Tensor gather(const Tensors& tensors, at::Device device, int64_t dim);

}  // namespace anyshard::devices
