// The operators that a compiled CPU graph calls in place of torch's products and attention. Those
// of kernels/decoding.h have no derivative.
#pragma once

namespace anyshard {

void define_product_operators();

}  // namespace anyshard
