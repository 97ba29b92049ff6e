// A few numbers that tell whether two tensors are equal but for rounding, which a hash cannot.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <span>

namespace anyshard {

struct Fingerprint {
  static constexpr size_t kLanes = 8;
  // For floats: 8 projections on fixed directions, divided by the norm, and then the norm's
  // logarithm. The distance between two tensors' lanes is about their relative difference.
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

// The part of a fingerprint that follows from the shape and the dtype alone.
Fingerprint outline_of(const at::Tensor& x);

// `x` without its broadcast dimensions, so that a mask that is expanded over batch and heads is
// read only once.
at::Tensor without_repeats(at::Tensor x);

// The fingerprint of the floats among a call's arguments. Each is compared relative to its own
// size, however small.
Fingerprint fingerprint_of(std::span<const double> numbers);

// The relative difference that rounding can explain in floats of this dtype.
double tolerance_of(at::ScalarType dtype);

}  // namespace anyshard
