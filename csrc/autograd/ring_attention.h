// Attention over a sharded sequence. Keys pass by a block at a time, forward and again backward, so
// a rank keeps only its own.
#pragma once

#include "autograd/ring_pass.h"

namespace anyshard {

// The operands are pieces, as scaled_dot_product_attention takes them. `mask` may be undefined, and
// otherwise has the columns of all keys. `seed` is as for ring_forward.
at::Tensor ring_attention(const RingCall& call, const at::Tensor& query, const at::Tensor& key,
                          const at::Tensor& value, const at::Tensor& mask, const at::Tensor& seed);

void define_ring_operators();

}  // namespace anyshard
