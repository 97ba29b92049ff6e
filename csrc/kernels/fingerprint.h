// A few numbers that tell whether two tensors are equal but for rounding, which a hash cannot.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <span>

namespace anyshard {

struct Fingerprint {
  static constexpr size_t kLanes = 8;
  // Of floats: projections on fixed directions over the norm, and then the norm's logarithm. The
  // distance between two tensors' lanes is about that between the tensors, over their norm.
  using Lanes = std::array<double, kLanes + 1>;

  // A hash of the shape, the dtype, integers and bools, and of the places of special floats: NaN,
  // the infinities, and the greatest finite values, which masks use for those.
  uint64_t exact = 0;
  double tolerance = 0;  // the greatest distance that counts as rounding
  Lanes lanes{};
};

double distance(const Fingerprint::Lanes& a, const Fingerprint::Lanes& b);

// Whether it has values of its own, as a wrapper or a tensor on the meta device has not.
bool has_values(const at::Tensor& x);

// It depends on the values alone, and not on the strides. For a device's tensor the host waits.
Fingerprint fingerprint_of(const at::Tensor& x);

// What the shape and the dtype alone tell.
Fingerprint outline_of(const at::Tensor& x);

// What is read of `x`: a large mask that is expanded over batch and heads is read once.
at::Tensor without_repeats(at::Tensor x);

// Of the floats among a call's arguments. Each counts by its own size, however small.
Fingerprint fingerprint_of(std::span<const double> numbers);

// Of floats of this dtype.
double tolerance_of(at::ScalarType dtype);

}  // namespace anyshard
