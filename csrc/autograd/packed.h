// The operators of kernels/packed.h. A product has a derivative for its input.
#pragma once

namespace anyshard {

void define_packed_operators();

}  // namespace anyshard
