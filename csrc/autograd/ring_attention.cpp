#include "autograd/ring_attention.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

namespace anyshard {
namespace {

// The query, key, value and mask, as autocast would have them. Every rank finds the same faults,
// also one that computes nothing.
Tensors checked(Tensors inputs) {
  const at::DeviceType device = inputs[0].device().type();
  if (at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device)) {
    for (at::Tensor& x : inputs)
      x = at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), x, device);
  }
  const at::ScalarType dtype = inputs[0].scalar_type();
  TORCH_CHECK(at::isFloatingType(dtype) && inputs[1].scalar_type() == dtype &&
                  inputs[2].scalar_type() == dtype,
              "attention needs a query, key and value of one floating dtype, but they are ", dtype,
              ", ", inputs[1].scalar_type(), " and ", inputs[2].scalar_type());
  for (const at::Tensor& x : inputs) {
    TORCH_CHECK(!x.defined() || x.device() == inputs[0].device(),
                "attention needs its operands on one device, but they are on ", inputs[0].device(),
                " and ", x.device());
  }
  const at::ScalarType mask = inputs[3].defined() ? inputs[3].scalar_type() : dtype;
  TORCH_CHECK(mask == dtype || mask == at::kBool || mask == at::kFloat,
              "attn_mask must be bool, float32 or ", dtype, " as the query is, but it is ", mask);
  return inputs;
}

// Gives each of `inputs` one dimension of batch and one of heads, and returns the result's shape.
Shape make_four_dims(Tensors& inputs) {
  int64_t ndim = 0;
  for (int i = 0; i < 3; ++i) ndim = std::max(ndim, inputs[i].dim());
  for (at::Tensor& x : inputs) {
    while (x.defined() && x.dim() < std::max<int64_t>(ndim, 4)) x = x.unsqueeze(0);
  }
  const auto batch_of = [&](int i) { return inputs[i].sizes().slice(0, inputs[i].dim() - 3); };
  const Shape batch = at::infer_size(at::infer_size(batch_of(0), batch_of(1)), batch_of(2));
  const auto heads_of = [&](int i) { return inputs[i].sizes().slice(inputs[i].dim() - 3, 1); };
  const int64_t groups = at::infer_size(heads_of(1), heads_of(2))[0];
  const int64_t heads = heads_of(0)[0] == 1 ? groups : heads_of(0)[0];
  const std::array wanted{heads, groups, groups, int64_t{-1}};
  for (int i = 0; i < 4; ++i) {
    at::Tensor& x = inputs[i];
    if (!x.defined() || (i == 3 && x.dim() == 4)) continue;
    Shape shape = batch;
    shape.insert(shape.end(), {wanted[i], -1, -1});
    x = x.expand(shape).flatten(0, -4);
    if (i < 3 && x.stride(3) != 1) x = x.contiguous();
  }
  Shape shape = batch;
  shape.insert(shape.end(), {heads, inputs[0].size(2), inputs[2].size(3)});
  return {shape.end() - ndim, shape.end()};
}

// A mask may hide a whole row by a huge finite number. That absorbs the scores, so torch weighs its
// keys equally, and it would also absorb the sums by which tiles are merged.
void level_absorbed_rows(at::Tensor& query, at::Tensor& mask) {
  if (!mask.defined() || !mask.is_floating_point() || mask.size(3) == 0) return;
  const at::Tensor most = mask.detach().amax(3, true);
  const double huge = query.scalar_type() == at::kDouble ? 0x1p58 : 0x1p29;
  const at::Tensor far = (most.abs() > 64) & most.isfinite();
  if (mask.is_cpu() && !far.any().item<bool>()) return;
  mask = mask.to(at::promote_types(mask.scalar_type(), at::kFloat)) - most.masked_fill(~far, 0);
  query = query.masked_fill(far & (most.abs() >= huge), 0);
}

}  // namespace

at::Tensor ring_attention(const RingCall& given, const at::Tensor& query, const at::Tensor& key,
                          const at::Tensor& value, const at::Tensor& mask) {
  TORCH_CHECK(given.dropout >= 0 && given.dropout <= 1,
              "dropout_p must be between 0 and 1, but is ", given.dropout);
  RingCall call = given;
  call.scale = given.scale.value_or(1 / std::sqrt(std::max<double>(query.size(-1), 1)));
  Tensors inputs = checked({query, key, value, mask});
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Shape shape = make_four_dims(inputs);
  if (query.is_meta()) return (inputs[0].sum() + inputs[1].sum() + inputs[2].sum()).expand(shape);
  level_absorbed_rows(inputs[0], inputs[3]);
  at::Tensor seed;
  if (call.dropout > 0) {  // ranks that merge draw the same number, and have different keys
    seed = at::randint(int64_t{1} << 62, {1}, query.options().dtype(at::kLong)) +
           (call.ring->keys.empty() ? 0 : call.ring->keys[0].begin);
  }
  const Tensors results = ring_forward(call, inputs, seed);
  if (std::ranges::none_of(inputs, wants_grad)) return results[0].view(shape);
  call.neighbours.link.caller += ", backward";
  const auto backward = [call, seed](const Tensors& grads, const Tensors& saved) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    return ring_backward(call, {saved.begin(), saved.begin() + 4}, seed, {saved[4], saved[5]},
                         grads[0]);
  };
  Tensors saved = inputs;
  // Where torch has no fused kernel, it lets the result be written to. This copies only then,
  // but on a device at once: its allocator records no stream for memory that is copied lazily.
  saved.push_back(results[0].is_cpu() ? at::_lazy_clone(results[0]) : results[0].clone());
  saved.push_back(results[1]);
  record(inputs, results[0], {"anyshard::ring_attention_backward", backward, std::move(saved)});
  return results[0].view(shape);
}

}  // namespace anyshard
