#include "autograd/ring_attention.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>

#include "layout/encoding.h"

namespace anyshard {
namespace {

// Checks the query, key, value and mask, and casts them as autocast would. Every rank raises the
// same errors, even one that has nothing to compute.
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

// A mask may hide a whole row by adding a huge finite number. In floating point that swallows the
// scores, so torch weighs the row's keys equally. It would also swallow the log-sum-exps by which
// tiles are merged, so this shifts such a row's mask to zero, and zeroes its query.
void level_absorbed_rows(at::Tensor& query, at::Tensor& mask) {
  if (!mask.defined() || !mask.is_floating_point() || mask.size(3) == 0) return;
  const at::Tensor most = mask.detach().amax(3, true);
  const double huge = query.scalar_type() == at::kDouble ? 0x1p58 : 0x1p29;
  const at::Tensor far = (most.abs() > 64) & most.isfinite();
  if (mask.is_cpu() && !is_traced() && !far.any().item<bool>()) return;
  mask = mask.to(at::promote_types(mask.scalar_type(), at::kFloat)) - most.masked_fill(~far, 0);
  query = query.masked_fill(far & (most.abs() >= huge), 0);
}

// An operator takes the four inputs and the seed first, and the call last.
std::string ring_schema(const char* name, const char* more) {
  return text(name, "(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed, ", more,
              "int[] ring, str[] merging_groups, float dropout, float scale, bool keys_need_grad, "
              "bool mask_needs_grad, ",
              Neighbours::schema(), ")");
}

Values ring_values(const RingCall& call, const Tensors& inputs, const at::Tensor& seed,
                   const Tensors& more = {}) {
  Values values{inputs[0], inputs[1], inputs[2], optional_value(inputs[3]), optional_value(seed)};
  values.insert(values.end(), more.begin(), more.end());
  values.insert(values.end(), {encoded_plan(*call.ring), names_of(call.merging), call.dropout,
                               *call.scale, call.keys_need_grad, call.mask_needs_grad});
  Neighbours neighbours = call.neighbours;
  if (!call.merging.empty()) neighbours.link.settings = call.merging[0].settings;
  return neighbours.after(std::move(values));
}

RingCall ring_call_of(const Values& values) {
  const auto v = std::span(values).last(6 + Neighbours::kValues);
  const Neighbours neighbours = Neighbours::of_operator(v.subspan(6));
  return {decoded_plan<Ring>(v[0].toIntVector()),
          neighbours,
          links_named(v[1], "attention", neighbours.link.settings),
          v[2].toDouble(),
          v[3].toDouble(),
          v[4].toBool(),
          v[5].toBool()};
}

Tensors ring_inputs(const Values& v) {
  return {v[0].toTensor(), v[1].toTensor(), v[2].toTensor(), optional_tensor(v[3])};
}

const Operator& ring_gradients_operator() {
  static const Operator instance(
      ring_schema("ring_attention_gradients", "Tensor result, Tensor log_sum, Tensor grad, ") +
          " -> (Tensor, Tensor, Tensor, Tensor)",
      [](const Values& v) {
        const Tensors results{v[5].toTensor(), v[6].toTensor()};
        return with_empties(ring_backward(ring_call_of(v), ring_inputs(v), optional_tensor(v[4]),
                                          results, v[7].toTensor()),
                            results[1]);
      });
  return instance;
}

Tensors attend(RingCall call, const Tensors& inputs, const at::Tensor& seed);

const Operator& ring_operator() {
  static const Operator instance(
      ring_schema("ring_attention", "") + " -> (Tensor, Tensor)",
      [](const Values& v) {
        const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
        return with_empties(ring_forward(ring_call_of(v), ring_inputs(v), optional_tensor(v[4])),
                            {});
      },
      [](const Values& v) {
        const Tensors results = attend(ring_call_of(v), ring_inputs(v), optional_tensor(v[4]));
        return Values(results.begin(), results.end());
      });
  return instance;
}

// The result with its history, and each row's log-sum-exp.
Tensors attend(RingCall call, const Tensors& inputs, const at::Tensor& seed) {
  call.keys_need_grad = inputs[1].requires_grad() || inputs[2].requires_grad();
  call.mask_needs_grad = inputs[3].defined() && inputs[3].requires_grad();
  const bool uses_operators = call.neighbours.link.uses_operators();
  Tensors results =
      uses_operators ? tensors_of(ring_operator().below_autograd(ring_values(call, inputs, seed)))
                     : ring_forward(call, inputs, seed);
  if (std::ranges::none_of(inputs, wants_grad)) return results;
  call.neighbours.link.caller += ", backward";
  const auto backward = [call, seed](const Tensors& grads, const Tensors& saved) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensors inputs(saved.begin(), saved.begin() + 4);
    if (at::GradMode::is_enabled())
      return differentiable_ring_backward(call, inputs, seed, grads[0]);
    if (!call.neighbours.link.uses_operators()) {
      return ring_backward(call, inputs, seed, {saved[4], saved[5]}, grads[0]);
    }
    const Values arguments = ring_values(call, inputs, seed, {saved[4], saved[5], grads[0]});
    const std::array needs{true, call.keys_need_grad, call.keys_need_grad, call.mask_needs_grad};
    return without_empties(ring_gradients_operator()(arguments), needs);
  };
  // Torch's unfused attention lets a program modify its result before backward, so backward needs a
  // copy. Copy-on-write makes that free on the CPU. On a GPU it is a real copy, since the allocator
  // would not know which stream uses a lazy one.
  const bool is_lazy = results[0].is_cpu() && !uses_operators;
  Tensors saved = inputs;
  saved.push_back(is_lazy ? at::_lazy_clone(results[0]) : results[0].clone());
  saved.push_back(results[1]);
  record(inputs, results[0], {"anyshard::ring_attention_backward", backward, std::move(saved)});
  return results;
}

}  // namespace

at::Tensor ring_attention(const RingCall& given, const at::Tensor& query, const at::Tensor& key,
                          const at::Tensor& value, const at::Tensor& mask, const at::Tensor& seed) {
  TORCH_CHECK(given.dropout >= 0 && given.dropout <= 1,
              "dropout_p must be between 0 and 1, but is ", given.dropout);
  RingCall call = given;
  call.scale = given.scale.value_or(1 / std::sqrt(std::max<double>(query.size(-1), 1)));
  Tensors inputs = checked({query, key, value, mask});
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Shape shape = make_four_dims(inputs);
  if (query.is_meta()) return (inputs[0].sum() + inputs[1].sum() + inputs[2].sum()).expand(shape);
  level_absorbed_rows(inputs[0], inputs[3]);
  return attend(std::move(call), inputs, seed)[0].view(shape);
}

void define_ring_operators() {
  ring_operator();
  ring_gradients_operator();
}

}  // namespace anyshard
