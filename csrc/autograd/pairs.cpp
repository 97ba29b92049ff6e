#include "autograd/pairs.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/engine.h>

#include "autograd/device_pass.h"
#include "comm/handshake/meeting.h"
#include "comm/profiling.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

SwapCall issued(SwapCall call) {
  call.grad_mode = at::GradMode::is_enabled();
  call.traces = Trace::running();
  return call;
}

// Waits for a synchronous call. If the wait is interrupted, as by Ctrl-C, the message is half sent,
// so the group is abandoned.
template <class Wait>
auto to_the_end(Group& group, Swap& swap, Wait wait) {
  try {
    return wait();
  } catch (...) {
    if (!swap.has_ended_on_host()) group.abandon_soon(message_of(std::current_exception()));
    throw;
  }
}

at::Tensor finish_swap(const GroupPtr& group, Swap& swap, std::optional<uint64_t> sequence);

struct SwapBack {
  GroupPtr group;
  SwapCall back;                     // without its tensor
  std::optional<Shape> input_shape;  // if the input needs a gradient
  bool arrived_final;

  Tensors operator()(const Tensors& grads, const Tensors& /*saved*/) const {
    TORCH_CHECK(
        !arrived_final, "a second derivative would have to pass through a rank that had ",
        "no input with a gradient, as in recv. Use shift, with an input that requires grad ",
        "on every rank.");
    SwapCall call = issued(back);
    call.x = grads[0];
    call.is_final = !input_shape && wants_grad(grads[0]);
    const ProfiledCall profiled(*group, call);
    const auto swap = std::make_shared<Swap>(*group, std::move(call));
    // The other rank may ask for its gradient much later in its backward, and only after it has
    // sent one of its own. So this rank goes on, and only the end of its pass waits.
    torch::autograd::Engine::get_default_engine().queue_callback([swap, group = group] {
      try {
        to_the_end(*group, *swap, [&] { swap->await_departure(); });
      } catch (...) {
        rethrow_for_torch();
        throw;
      }
    });
    const at::Tensor g =
        to_the_end(*group, *swap, [&] { return finish_swap(group, *swap, std::nullopt); });
    if (!input_shape) return {at::Tensor()};
    if (back.from != kNobody) return {g};
    // The input was sent to nobody, so its gradient is zero. That is still computed from `g`, so
    // that a second backward reaches this node.
    return {at::real(g.sum()).to(*back.result_device).expand(*input_shape)};
  }
};

void record_swap(const GroupPtr& group, const Swap& swap, const at::Tensor& result,
                 std::optional<uint64_t> sequence) {
  const SwapCall& call = swap.call();
  const Header* arrived = call.from != kNobody ? &swap.arrived_header() : nullptr;
  const bool answers = arrived != nullptr && arrived->has(Header::kNeedsGrad);
  const bool is_final = arrived != nullptr && arrived->has(Header::kFinal);
  const bool own = swap.sends_with_gradient();
  if (!call.grad_mode || !(own || answers || is_final)) return;
  if (!result.is_floating_point() && !result.is_complex()) {
    throw MismatchError(text(call.name(), " was given a tensor that requires grad on rank ",
                             group->rank(), ", but what rank ", call.from, " sent is of a dtype ",
                             "that has no gradient, so no backward could reach the call."));
  }
  SwapCall back;
  back.collective = call.collective;
  if (call.collective != Collective::Shift) {
    back.collective = answers ? Collective::Send : Collective::Recv;
  }
  if (answers) {
    back.to = call.from;
    back.answers = arrived->undoes;
  }
  if (own) {
    back.from = call.to;
    back.awaits = swap.number();
    back.result_device = call.x.device();
  }
  record(own ? call.x : at::Tensor(), result,
         {text("anyshard::", call.name(), "_backward"),
          SwapBack{group, std::move(back), own ? std::optional(call.x.sizes().vec()) : std::nullopt,
                   is_final},
          {},
          sequence});
}

at::Tensor finish_swap(const GroupPtr& group, Swap& swap, std::optional<uint64_t> sequence) {
  const SwapCall& call = swap.call();
  at::Tensor result = swap.await_arrival();
  const bool arrived = result.defined();
  if (!arrived) result = at::empty({0}, call.x.options());
  const auto bytes = static_cast<int64_t>(call.from != group->rank() ? result.nbytes() : 0);
  const ProfiledTransfer profiled(*group, bytes);
  for (const auto& trace : call.traces) trace->add({collective_name(call.collective), bytes});
  const at::AutoGradMode as_issued(call.grad_mode);
  keep_backward_on_this_thread(result);
  record_swap(group, swap, result, sequence);
  return arrived && call.result_device ? result.to(*call.result_device) : result;
}

}  // namespace

at::Tensor swap(const GroupPtr& group, SwapCall call) {
  const ProfiledCall profiled(*group, call);
  Swap started(*group, issued(std::move(call)));
  return to_the_end(*group, started, [&] {
    started.await_departure();
    return finish_swap(group, started, std::nullopt);
  });
}

PendingSwap::PendingSwap(GroupPtr group, SwapCall call)
    : group_(std::move(group)),
      sequence_(at::sequence_number::get_and_increment()),
      swap_(*group_, issued(std::move(call))) {}

bool PendingSwap::is_completed() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && swap_.has_ended();
}

const at::Tensor& PendingSwap::wait() {
  const std::scoped_lock lock(mutex_);
  if (!result_.defined()) {
    const ProfiledCall profiled(*group_, swap_.call());
    swap_.await_departure();
    result_ = finish_swap(group_, swap_, sequence_);
  }
  return result_;
}

}  // namespace anyshard
