// One pass of the keys round the ring, forward or backward.
#pragma once

#include "autograd/link.h"
#include "autograd/node.h"
#include "layout/ring.h"

namespace anyshard {

struct RingCall {
  std::shared_ptr<const Ring> ring;
  Neighbours neighbours;
  // Ranks with the same queries and other keys. No key goes between them: they merge their results.
  std::vector<Link> merging;
  double dropout = 0;
  std::optional<double> scale;
  bool keys_need_grad = false;  // or the values
  bool mask_needs_grad = false;
};

// `inputs` are the query, key, value and mask, of four dimensions each. `seed` is for dropout:
// its key, and then the global index of the first score of each row.
// Gives the result, and each row's log-sum-exp, which is 0 for a row that sees no key.
Tensors ring_forward(const RingCall& call, const Tensors& inputs, const at::Tensor& seed);

// The gradients of the four inputs, in float32 or wider. Those that are not needed may be
// undefined.
Tensors ring_backward(const RingCall& call, const Tensors& inputs, const at::Tensor& seed,
                      const Tensors& results, const at::Tensor& grad);

// The same with a history, for a second derivative.
Tensors differentiable_ring_backward(const RingCall& call, const Tensors& inputs,
                                     const at::Tensor& seed, const at::Tensor& grad);

}  // namespace anyshard
