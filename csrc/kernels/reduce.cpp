#include "kernels/reduce.h"

#include <ATen/OpMathType.h>

#include "kernels/dispatch.h"

namespace anyshard {
namespace {

void reduce_aten(const Region& to, std::span<const Region> sources, Op op) {
  const at::ScalarType dtype = to.tensor->scalar_type();
  const auto values = [&](const Region& region) { return bytes_of(region).view(dtype); };
  // ATen has no arithmetic for the wider unsigned integers. With the top bit flipped, int64 orders
  // them rightly.
  const bool is_bare = c10::isBarebonesUnsignedType(dtype);
  const auto flipped = [&](const at::Tensor& x) {
    return is_bare ? x.to(at::kLong).bitwise_xor(op == Op::Sum ? 0 : INT64_MIN) : x;
  };
  at::Tensor result = flipped(values(sources[0]));
  if (is_narrow(dtype)) result = result.to(at::toOpMathType(dtype));
  for (const Region& source : sources.subspan(1)) {
    const at::Tensor term = flipped(values(source));
    if (op == Op::Max) {
      result = result.maximum(term);
    } else if (op == Op::Min) {
      result = result.minimum(term);
    } else {
      result = result.add(term);
    }
  }
  result = flipped(result);
  values(to).copy_(op == Op::Avg ? result.div(std::ssize(sources)) : result);
}

bool reduce_on_device(const Region& to, std::span<const Region> sources, Op op) {
  const DeviceKernels* device = device_kernels(*to.tensor);
  const at::Tensor terms = device != nullptr ? joined_view(sources) : at::Tensor();
  const at::ScalarType real = c10::toRealValueType(to.tensor->scalar_type());
  return terms.defined() && device->reduce(bytes_of(to).view(real), terms.view(real), op);
}

}  // namespace

ReduceKernel reduce_kernel(at::ScalarType dtype, Op op) {
  const ReduceKernel kernel = vector_kernels().reduce(dtype, op);
  TORCH_CHECK(kernel != nullptr, "op=\"", op_name(op), "\" is not defined for torch.",
              c10::getDtypeNames(dtype).first, ". Cast the tensor first, as with x.float().");
  return kernel;
}

void reduce(const Region& to, std::span<const Region> sources, Op op) {
  if (to.size() == 0) return;
  if (!has_cpu_kernels(*to.tensor) && op <= Op::Min) {
    if (!reduce_on_device(to, sources, op)) reduce_aten(to, sources, op);
    return;
  }
  std::vector<const std::byte*> starts;
  for (const Region& source : sources) starts.push_back(source.data + source.blocks.first.offset);
  reduce_kernel(to.tensor->scalar_type(), op)(to.data + to.blocks.first.offset, starts.data(),
                                              std::ssize(starts), to.size());
}

}  // namespace anyshard
