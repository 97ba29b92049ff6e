// The operators of kernels/decoding.h. They have no derivative.
#pragma once

namespace anyshard {

void define_decoding_operators();

}  // namespace anyshard
