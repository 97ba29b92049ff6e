#include "kernels/packed.h"

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include "kernels/dispatch.h"
#include "kernels/output.h"
#include "kernels/product.h"
#include "layout/shape.h"

namespace anyshard {
namespace {

// With more rows than these, it is quicker to unpack the weight and call torch's product.
constexpr int64_t kMostRowsOnCpu = 64, kMostRowsOnDevice = 8;

bool is_kernel_dtype(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf;
}

// The matrices of a batch count as one, of all their rows. Gives nothing if no kernel can read it.
std::optional<PackedMatrix> matrix_of(const Packed& weight) {
  const int64_t width = weight.width(), group = std::min(weight.group, width);
  const bool is_dense = weight.codes.is_contiguous() && weight.scales.is_contiguous() &&
                        (!weight.zeros.defined() || weight.zeros.is_contiguous());
  if (!is_dense || weight.codes.numel() == 0 || width % kPackedStep != 0 ||
      group % kPackedStep != 0 || weight.codes.storage_offset() % 16 != 0) {
    return std::nullopt;
  }
  return PackedMatrix{weight.code,
                      weight.codes.const_data_ptr<uint8_t>(),
                      weight.scales.const_data_ptr(),
                      weight.scale_dtype,
                      weight.zeros.defined() ? weight.zeros.const_data_ptr<int8_t>() : nullptr,
                      weight.codes.numel() / weight.codes.size(-1),
                      width,
                      group,
                      weight.scales.size(-1)};
}

template <class Select>
Packed selected(Packed weight, Select select) {
  for (at::Tensor* part : {&weight.codes, &weight.scales, &weight.zeros}) {
    if (part->defined()) *part = select(*part);
  }
  return weight;
}

at::Tensor unpacked_by_aten(const Packed& weight) {
  const at::Tensor& codes = weight.codes;
  at::Tensor values;
  if (codes_per_byte(weight.code) == 1) {
    values = codes.view(weight.code == Code::Int8 ? at::kChar : at::kFloat8_e4m3fn).to(at::kFloat);
  } else {
    const CodeTable table = values_of(weight.code);
    const at::Tensor pairs = at::stack({codes.bitwise_and(15), codes.bitwise_right_shift(4)}, -1);
    values = at::tensor(at::ArrayRef<float>(table))
                 .to(codes.device(), /*non_blocking=*/true)
                 .take(pairs.flatten(-2).to(at::kLong));
  }
  const at::Tensor group_of =
      at::arange(weight.width(), codes.options().dtype(at::kLong)).div(weight.group, "floor");
  if (weight.zeros.defined()) values.sub_(weight.zeros.index_select(-1, group_of));
  return values.mul_(weight.scales.view(weight.scale_dtype).index_select(-1, group_of));
}

// Calls `run(scratch, begin, end)` on torch's threads, for stretches of the matrix's rows.
template <class Run>
void over_rows(const PackedMatrix& matrix, int64_t inputs, Run run) {
  const int64_t grain = 1 + (4 * kParallelGrain / (matrix.width * inputs));
  at::parallel_for(0, matrix.rows, grain, [&](int64_t begin, int64_t end) {
    thread_local std::vector<float> scratch;
    scratch.resize(std::max<size_t>(scratch.size(), cpu::scratch_for(matrix)));
    run(scratch.data(), begin, end);
  });
}

at::Tensor few_rows_on_cpu(const at::Tensor& x, const PackedMatrix& matrix, at::IntArrayRef shape) {
  // The kernel prefetches ahead of itself, which leaves out the start.
  for (int64_t at = 0; at < cpu::kPackedAhead; at += 64) __builtin_prefetch(matrix.codes + at);
  for (int64_t at = 0; at < 512; at += 64)
    __builtin_prefetch(static_cast<const char*>(matrix.scales) + at);
  const int64_t inputs = x.numel() / matrix.width;
  thread_local std::vector<float> wide;
  wide.resize(std::max<size_t>(wide.size(), x.numel() + 16));
  float* aligned = wide.data() + (-reinterpret_cast<uintptr_t>(wide.data()) / sizeof(float) % 16);
  vector_kernels().widen_for_packed(matrix.code, x.scalar_type(), x.const_data_ptr(), x.numel(),
                                    aligned);
  at::Tensor result = new_output(shape, at::kFloat, at::kCPU);
  const cpu::PackedProduct job{matrix, aligned, inputs, result.mutable_data_ptr<float>(), is_amd()};
  over_rows(matrix, inputs, [&](float* scratch, int64_t begin, int64_t end) {
    vector_kernels().multiply_packed(job, scratch, begin, end);
  });
  return x.scalar_type() == at::kFloat ? result : result.to(x.scalar_type());
}

// Unpacks a slab of rows at a time, so that no float copy of a large weight exists.
at::Tensor by_slabs(const at::Tensor& x, const Packed& weight, bool is_turned) {
  const int64_t rows = weight.codes.size(0), width = weight.width();
  const int64_t slab = std::max<int64_t>((x.is_cpu() ? 1 << 21 : 1 << 27) / (width + 1), 64) & ~63;
  const bool widens = x.is_cpu() && x.scalar_type() != at::kDouble;
  const at::Tensor wide = widens ? x.to(at::kFloat) : x;
  const auto part_of = [&](int64_t begin) {
    const auto slice = [&](const at::Tensor& part) { return part.slice(0, begin, begin + slab); };
    const at::Tensor values = unpack(selected(weight, slice), wide.scalar_type());
    return is_turned ? product(wide.slice(1, begin, begin + slab), values.t())
                     : product(wide, values);
  };
  if (rows <= slab) return part_of(0).to(x.scalar_type());
  if (is_turned) {
    at::Tensor sum = part_of(0).to(at::promote_types(x.scalar_type(), at::kFloat));
    for (int64_t begin = slab; begin < rows; begin += slab) sum.add_(part_of(begin));
    return sum.to(x.scalar_type());
  }
  at::Tensor result = new_output({x.size(0), rows}, x.scalar_type(), x.device());
  for (int64_t begin = 0; begin < rows; begin += slab)
    result.slice(1, begin, begin + slab).copy_(part_of(begin));
  return result;
}

at::Tensor times_one(const at::Tensor& x, const Packed& weight, bool is_turned) {
  at::DimVector shape(x.sizes());
  shape.back() = is_turned ? weight.width() : weight.codes.size(0);
  if (x.numel() == 0 || weight.codes.numel() == 0) return x.new_zeros(shape);
  const int64_t inputs = x.numel() / x.size(-1);
  const std::optional<PackedMatrix> matrix = matrix_of(weight);
  if (matrix && !is_turned && is_kernel_dtype(x.scalar_type())) {
    if (has_cpu_kernels(x) && inputs <= kMostRowsOnCpu) {
      return few_rows_on_cpu(x.contiguous(), *matrix, shape);
    }
    if (const DeviceKernels* device = device_kernels(x); device && inputs <= kMostRowsOnDevice) {
      const bool is_aligned = x.is_contiguous() && x.storage_offset() % 8 == 0;
      at::Tensor result = x.new_empty(shape);
      device->packed_product(is_aligned ? x : x.clone(at::MemoryFormat::Contiguous), *matrix,
                             result);
      return result;
    }
  }
  return by_slabs(x.reshape({inputs, x.size(-1)}), weight, is_turned).view(shape);
}

}  // namespace

Packed packed_of(const at::Tensor& codes, const at::Tensor& scales,
                 const std::optional<at::Tensor>& zeros, int64_t code, int64_t group,
                 at::ScalarType scale_dtype) {
  TORCH_CHECK(code >= 0 && code <= static_cast<int64_t>(Code::BnbFloat4) && group > 0 &&
                  is_kernel_dtype(scale_dtype),
              "there is no packed form with code ", code, ", groups of ", group, " and scales of ",
              scale_dtype);
  Packed weight{codes, scales,     zeros.value_or(at::Tensor()), static_cast<Code>(code),
                group, scale_dtype};
  const int64_t last = codes.dim() - 1;
  const bool agree =
      last >= 0 && codes.scalar_type() == at::kByte && scales.dim() == codes.dim() &&
      scales.sizes().slice(0, last) == codes.sizes().slice(0, last) &&
      // A piece without columns may still have the scale that a whole row shares.
      (scales.size(last) == ceil_div(weight.width(), group) || codes.size(last) == 0) &&
      scales.itemsize() == c10::elementSize(scale_dtype) && scales.device() == codes.device() &&
      (!zeros || (is_integer(weight.code) && zeros->scalar_type() == at::kChar &&
                  zeros->sizes() == scales.sizes() && zeros->device() == codes.device()));
  TORCH_CHECK(agree, "codes of ", codes.sizes(), " and ", codes.dtype(), " in groups of ", group,
              " disagree with their scales of ", scales.sizes(), " and ", scales.dtype(),
              ", or with their zeros");
  return weight;
}

at::Tensor unpack(const Packed& weight, at::ScalarType dtype) {
  at::DimVector shape(weight.codes.sizes());
  shape.back() = weight.width();
  if (weight.codes.numel() == 0) return weight.codes.new_empty(shape, dtype);
  const std::optional<PackedMatrix> matrix = matrix_of(weight);
  if (matrix && has_cpu_kernels(weight.codes)) {
    at::Tensor result = new_output(shape, at::kFloat, at::kCPU);
    over_rows(*matrix, 1, [&](float* scratch, int64_t begin, int64_t end) {
      vector_kernels().unpack_rows(*matrix, result.mutable_data_ptr<float>(), scratch, begin, end);
    });
    return result.to(dtype);
  }
  if (const DeviceKernels* device = device_kernels(weight.codes); device && matrix) {
    at::Tensor result = weight.codes.new_empty(shape, is_kernel_dtype(dtype) ? dtype : at::kFloat);
    device->unpack(*matrix, result);
    return result.to(dtype);
  }
  return unpacked_by_aten(weight).to(dtype).contiguous();
}

at::Tensor packed_linear(const at::Tensor& x, const Packed& weight,
                         const std::optional<at::Tensor>& ends, bool is_turned) {
  const at::Tensor& codes = weight.codes;
  const bool has_dims =
      ends ? x.dim() == 2 && codes.dim() == 3 && ends->dim() == 1 && ends->size(0) == codes.size(0)
           : x.dim() > 0 && codes.dim() == 2;
  TORCH_CHECK(has_dims && x.size(-1) == (is_turned ? codes.size(-2) : weight.width()) &&
                  x.is_floating_point() && x.device() == codes.device(),
              "cannot multiply ", x.sizes(), " of ", x.dtype(), " on ", x.device(),
              " by a packed weight with rows of ", weight.width(), " and codes of ", codes.sizes(),
              " on ", codes.device());
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (!ends) return times_one(x, weight, is_turned);
  const at::Tensor on_host = ends->to(at::kCPU, at::kLong).contiguous();
  at::Tensor result = x.new_zeros({x.size(0), is_turned ? weight.width() : codes.size(1)});
  for (int64_t i = 0, begin = 0; i < codes.size(0); ++i) {
    const int64_t end = on_host.const_data_ptr<int64_t>()[i];
    TORCH_CHECK(begin <= end && end <= x.size(0), "the ends must ascend, up to ", x.size(0));
    if (begin < end) {
      const Packed one = selected(weight, [&](const at::Tensor& part) { return part[i]; });
      result.slice(0, begin, end).copy_(times_one(x.slice(0, begin, end), one, is_turned));
    }
    begin = end;
  }
  return result;
}

}  // namespace anyshard
