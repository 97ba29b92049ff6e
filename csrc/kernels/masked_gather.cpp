#include "kernels/masked_gather.h"

#include <ATen/Context.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "kernels/copy.h"
#include "kernels/cpu/masked_gather_cpu.h"
#include "kernels/dispatch.h"
#include "kernels/output.h"
#include "layout/shape.h"

namespace anyshard {
namespace {

void check_lookup(const char* name, const at::Tensor& table, const at::Tensor& index,
                  int64_t start) {
  TORCH_CHECK(index.scalar_type() == at::kLong || index.scalar_type() == at::kInt, name,
              "(): Expected dtype int32/int64 for index, but got ", index.scalar_type());
  TORCH_CHECK(index.device() == table.device(), name, "(): the index is on ", index.device(),
              " but the shard is on ", table.device());
  TORCH_CHECK_VALUE(start >= 0, name, "(): start must not be negative, but got ", start);
}

void check_negative(const char* name, bool found, const at::Tensor& index) {
  TORCH_CHECK_INDEX(!found, name, "(): index ", index.min().item<int64_t>(),
                    " is out of bounds: indices are global and start at 0");
}

at::Tensor at_least_1d(const at::Tensor& tensor) {
  return tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor;
}

// For the ATen forms: each index within the shard, clamped, and whether it is this rank's.
std::pair<at::Tensor, at::Tensor> owned_index(const at::Tensor& index, int64_t start,
                                              int64_t length, int64_t skip = -1) {
  const at::Tensor local = index.to(at::kLong) - start;
  const at::Tensor clamped = local.clamp(0, length - 1);
  return {clamped, (clamped == local) & (local != skip - start)};
}

// Selects, and does not multiply: inf * 0 is NaN.
at::Tensor zero_unless(const at::Tensor& owned, const at::Tensor& values) {
  return at::where(owned, values, at::zeros({}, values.options()));
}

// `index`, with length 1 along each dimension but `dim` in which it is broadcast.
at::Tensor distinct_lines(at::Tensor index, int64_t dim) {
  for (int64_t d = 0; d < index.dim(); ++d) {
    if (d != dim && index.stride(d) == 0) index = index.slice(d, 0, 1);
  }
  return index;
}

// Atomic additions come in any order, and would round half precision after each.
void add_on_device(const DeviceKernels& device, at::Tensor table, int64_t dim, at::Tensor index,
                   at::Tensor values, int64_t start, int64_t skip) {
  if (values.is_complex()) {
    table = at::view_as_real(table);
    values = at::view_as_real(values);
    index = index.unsqueeze(-1).expand_as(values);
  }
  const at::ScalarType dtype = values.scalar_type();
  const at::Tensor lines = distinct_lines(index, dim).to(at::kLong);
  if ((dtype == at::kFloat || dtype == at::kDouble) &&
      !at::globalContext().deterministicAlgorithms()) {
    return device.masked_scatter_add({table, lines.expand_as(values), values, dim, start, skip});
  }
  const auto [sorted, order] = lines.sort(/*stable=*/true, dim, /*descending=*/false);
  at::DimVector shape(values.sizes());
  shape[dim] = ceil_div(shape[dim], kStretch);
  device.masked_sorted_add({table, sorted.contiguous().expand_as(values), values, dim, start, skip},
                           order.contiguous().expand_as(values),
                           new_output(shape, at::toOpMathType(dtype), values.device()));
}

// Adds `values` where `index` says, into a new table of their dtype, or into slots of their shape.
using Adding =
    std::function<at::Tensor(const at::Tensor& index, const at::Tensor& values, bool into_slots)>;

// Gradients in half precision are summed in float32: in bfloat16, 256 + 1 is 256. A float32 table
// would treble the memory, so where the indices are few against its `length` along `dim`, those
// that are equal are first summed in slots, one for each index.
at::Tensor add_precisely(const at::Tensor& index, const at::Tensor& values, int64_t dim,
                         int64_t length, const Adding& add) {
  const at::ScalarType dtype = values.scalar_type();
  const bool half = dtype == at::kHalf || dtype == at::kBFloat16;
  const bool kernel_widens = device_kernels(values) != nullptr;
  if (kernel_widens || at::toOpMathType(dtype) == dtype || (half && index.size(dim) <= 1))
    return add(index, values, false);
  const at::Tensor wide = values.to(at::toOpMathType(dtype));
  if (!half || 2 * index.size(dim) > length) return add(index, wide, false).to(dtype);
  const at::Tensor lines = distinct_lines(index, dim).movedim(dim, -1).contiguous();
  const at::Tensor sorted = std::get<0>(lines.sort(-1));
  const auto as_index = [&](const at::Tensor& x) { return x.movedim(-1, dim).expand_as(index); };
  const at::Tensor sums = add(as_index(at::searchsorted(sorted, lines)), wide, true);
  return add(as_index(sorted), sums.to(dtype), false);
}

at::Tensor scatter_into(at::IntArrayRef shape, int64_t dim, const at::Tensor& index,
                        const at::Tensor& values, int64_t start) {
  const at::Tensor result = new_output(shape, values.scalar_type(), values.device()).zero_();
  if (index.numel() == 0 || result.numel() == 0) return result;
  const at::Tensor table = at_least_1d(result);
  if (has_cpu_kernels(values)) {
    cpu::masked_scatter_add(table, dim, index, values, start);
  } else if (const DeviceKernels* device = device_kernels(values)) {
    add_on_device(*device, table, dim, index, values, start, -1);
  } else {
    const auto [local, owned] = owned_index(index, start, table.size(dim));
    table.scatter_add_(dim, local, zero_unless(owned, values));
  }
  return result;
}

at::Tensor add_rows(int64_t rows, const at::Tensor& index, const at::Tensor& values, int64_t start,
                    int64_t skip) {
  const at::Tensor result =
      new_output({rows, values.size(1)}, values.scalar_type(), values.device()).zero_();
  if (index.numel() == 0 || result.numel() == 0) return result;
  if (has_cpu_kernels(values)) {
    cpu::masked_embedding_add(result, index, values, start, skip);
  } else if (const DeviceKernels* device = device_kernels(values)) {
    add_on_device(*device, result, 0, index.unsqueeze(1).expand_as(values), values, start, skip);
  } else {
    const auto [local, owned] = owned_index(index, start, rows, skip);
    result.index_add_(0, local, zero_unless(owned.unsqueeze(1), values));
  }
  return result;
}

}  // namespace

at::Tensor masked_gather(const at::Tensor& shard, int64_t dim, const at::Tensor& index,
                         int64_t start) {
  dim = c10::maybe_wrap_dim(dim, shard.dim());
  at::Tensor result = new_output(index.sizes(), shard.scalar_type(), shard.device());
  if (index.numel() == 0) return result;  // torch.gather checks nothing more of an empty index
  check_lookup("masked_gather", shard, index, start);
  const at::Tensor table = at_least_1d(materialized(shard));
  const at::Tensor where = at_least_1d(materialized(index));
  TORCH_CHECK(where.dim() == table.dim(),
              "Index tensor must have the same number of dimensions as input tensor, but the index "
              "has shape ",
              index.sizes(), " and the shard ", shard.sizes());
  for (int64_t d = 0; d < table.dim(); ++d) {
    TORCH_CHECK(d == dim || where.size(d) <= table.size(d), "Size does not match at dimension ", d,
                " expected index ", index.sizes(), " to be no larger than self ", shard.sizes(),
                " apart from dimension ", dim);
  }
  if (has_cpu_kernels(shard)) {
    const at::Tensor dense = where.to(at::kLong).contiguous();
    check_negative("masked_gather", cpu::masked_gather(result, table, dim, dense, start), index);
    return result;
  }
  if (index.is_cpu()) check_negative("masked_gather", index.lt(0).any().item<bool>(), index);
  if (const DeviceKernels* device = device_kernels(shard)) {
    device->masked_gather({table, where.to(at::kLong), at_least_1d(result), dim, start});
    return result;
  }
  if (table.size(dim) == 0) return result.zero_();
  const auto [local, owned] = owned_index(where, start, table.size(dim));
  return result.copy_(zero_unless(owned, table.gather(dim, local)).reshape(index.sizes()));
}

at::Tensor masked_scatter_add(const at::Tensor& values, int64_t dim, const at::Tensor& index,
                              int64_t start, at::IntArrayRef shape) {
  dim = c10::maybe_wrap_dim(dim, std::ssize(shape));
  if (index.numel() == 0) return scatter_into(shape, dim, index, values, start);
  const Adding add = [&](const at::Tensor& at, const at::Tensor& added, bool into_slots) {
    return into_slots ? scatter_into(added.sizes(), dim, at, added, 0)
                      : scatter_into(shape, dim, at, added, start);
  };
  return add_precisely(at_least_1d(materialized(index)), at_least_1d(materialized(values)), dim,
                       shape.empty() ? 1 : shape[dim], add);
}

at::Tensor masked_embedding(const at::Tensor& index, const at::Tensor& weight, int64_t start,
                            int64_t skip) {
  TORCH_CHECK(weight.dim() == 2, "'weight' must be 2-D, but it has shape ", weight.sizes());
  check_lookup("masked_embedding", weight, index, start);
  at::DimVector shape(index.sizes());
  shape.push_back(weight.size(1));
  at::Tensor result = new_output(shape, weight.scalar_type(), weight.device());
  const at::Tensor flat = materialized(index).reshape({-1}).to(at::kLong).contiguous();
  if (has_cpu_kernels(weight)) {
    const bool negative = cpu::masked_embedding(result, flat, materialized(weight), start, skip);
    check_negative("masked_embedding", negative, index);
    return result;
  }
  if (index.is_cpu()) check_negative("masked_embedding", index.lt(0).any().item<bool>(), index);
  if (const DeviceKernels* device = device_kernels(weight)) {
    const at::Tensor rows = result.view({flat.numel(), weight.size(1)});
    device->masked_gather(
        {materialized(weight), flat.unsqueeze(1).expand_as(rows), rows, 0, start, skip});
    return result;
  }
  if (weight.size(0) == 0) return result.zero_();
  const auto [local, owned] = owned_index(flat, start, weight.size(0), skip);
  return result.copy_(zero_unless(owned.unsqueeze(1), weight.index_select(0, local)).view(shape));
}

at::Tensor masked_embedding_add(const at::Tensor& index, const at::Tensor& values, int64_t start,
                                int64_t skip, int64_t rows) {
  const Adding add = [&](const at::Tensor& at, const at::Tensor& added, bool into_slots) {
    return into_slots ? add_rows(at.size(0), at, added, 0, -1)
                      : add_rows(rows, at, added, start, skip);
  };
  return add_precisely(materialized(index).reshape({-1}).to(at::kLong).contiguous(),
                       materialized(values).reshape({index.numel(), values.size(-1)}), 0, rows,
                       add);
}

}  // namespace anyshard
