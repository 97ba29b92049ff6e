#include "kernels/masked_gather.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "kernels/copy.h"
#include "kernels/cpu/masked_gather_cpu.h"
#include "kernels/dispatch.h"
#include "kernels/output.h"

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

bool deterministic() { return at::globalContext().deterministicAlgorithms(); }

// The dtype in which gradients of `values` are added.
at::ScalarType adding_dtype(const at::Tensor& values) {
  if (values.scalar_type() == at::kComplexHalf) return at::kComplexFloat;
  return at::isFloat8Type(values.scalar_type()) ? at::kFloat : values.scalar_type();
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
  const at::Tensor result = new_output(shape, adding_dtype(values), values.device()).zero_();
  if (index.numel() > 0 && result.numel() > 0) {
    const at::Tensor table = at_least_1d(result);
    const at::Tensor where = at_least_1d(materialized(index));
    const at::Tensor added = at_least_1d(materialized(values).to(result.scalar_type()));
    if (has_cpu_kernels(values)) {
      cpu::masked_scatter_add(table, dim, where, added, start);
    } else if (const DeviceKernels* device = device_kernels(values)) {
      device->masked_scatter_add({table, where.to(at::kLong), added, dim, start}, deterministic());
    } else {
      const auto [local, owned] = owned_index(where, start, table.size(dim));
      table.scatter_add_(dim, local, zero_unless(owned, added));
    }
  }
  return result.to(values.scalar_type());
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
  const int64_t width = values.size(-1);
  const at::Tensor result =
      new_output({rows, width}, adding_dtype(values), values.device()).zero_();
  if (index.numel() > 0 && result.numel() > 0) {
    const at::Tensor flat = materialized(index).reshape({-1}).to(at::kLong).contiguous();
    const at::Tensor added = materialized(values).to(result.scalar_type()).reshape({-1, width});
    if (has_cpu_kernels(values)) {
      cpu::masked_embedding_add(result, flat, added, start, skip);
    } else if (const DeviceKernels* device = device_kernels(values)) {
      device->masked_scatter_add(
          {result, flat.unsqueeze(1).expand_as(added), added, 0, start, skip}, deterministic());
    } else {
      const auto [local, owned] = owned_index(flat, start, rows, skip);
      result.index_add_(0, local, zero_unless(owned.unsqueeze(1), added));
    }
  }
  return result.to(values.scalar_type());
}

}  // namespace anyshard
