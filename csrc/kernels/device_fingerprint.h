// A fingerprint that a device computes, without the host's waiting for it. It has the properties of
// fingerprint.h's, but other directions and another hash, so the two kinds are never compared.
#pragma once

#include "kernels/fingerprint.h"

namespace anyshard {

// Whether `x` has elements on a device, in a form that can be read there.
bool is_read_on_device(const at::Tensor& x);

// Launches the work. The result is on the device, with the rows of kernels/fingerprint_rows.h.
at::Tensor fingerprint_rows(const at::Tensor& x);

// Finishes a fingerprint on the host, from the GPU's partial sums in `rows` and the tensor's
// `outline`.
Fingerprint fingerprint_from(const at::Tensor& rows, Fingerprint outline);

}  // namespace anyshard
