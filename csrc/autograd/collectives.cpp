#include "autograd/collectives.h"

#include <ATen/ATen.h>
#include <ATen/SequenceNumber.h>

#include "autograd/node.h"
#include "comm/collectives.h"
#include "comm/meeting.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

// A forward call as its backward sees it. Each adjoint is made of differentiable collectives, which
// gives higher derivatives for free.
struct Undo {
  GroupPtr group;
  CallId id;
  std::string caller;
  Collective forward;
  Op op;
  Grad grad;
  int64_t root;
  int64_t dim;
  int64_t cat_dim;
  Sizes sizes;
  Sizes recv_sizes;
  uint32_t origin;
  std::vector<at::DimVector> input_shape = {};  // empty for None

  [[nodiscard]] at::Tensor call(Call call) const {
    call.undoes = id;
    call.caller = caller;
    call.origin = origin;
    return collective(group, std::move(call)).tensor;
  }

  [[nodiscard]] bool sums() const {
    TORCH_CHECK(grad != Grad::Unsaid, "backward reached an ", collective_name(forward),
                " that was called without `grad`. Every rank holds its result, so two gradients "
                "are possible. Pass grad=\"sum\" if each rank has a loss of its own and the ranks' "
                "gradients are to be added, or grad=\"local\" if all ranks compute the same loss "
                "and each keeps its own gradient.");
    return grad == Grad::Sum;
  }

  // Every rank used the whole, so a piece's gradient is the sum of their slices, or this rank's.
  [[nodiscard]] at::Tensor piece_of(const at::Tensor& g, const Sizes& runs) const {
    return call({.collective = sums() ? Collective::ReduceScatter : Collective::Split,
                 .x = g,
                 .dim = dim,
                 .sizes = runs,
                 .trusted = !sums()});
  }

  [[nodiscard]] at::Tensor whole_of(const at::Tensor& g, Grad how) const {
    return call(
        {.collective = Collective::AllGather, .x = g, .dim = dim, .sizes = sizes, .grad = how});
  }

  [[nodiscard]] at::Tensor summed(const at::Tensor& g, Grad how) const {
    return call({.collective = Collective::AllReduce, .x = g, .grad = how});
  }

  // From the gradient of a reduction, and the reduction itself where `op` picks, to this rank's.
  [[nodiscard]] at::Tensor through_op(const at::Tensor& g, const at::Tensor& x,
                                      const at::Tensor& reduced) const {
    if (op == Op::Sum) return g;
    if (op == Op::Avg) return g / group->size();
    const at::Tensor wins = x.detach().eq(reduced.detach()) | x.detach().isnan();
    const at::Tensor winners = summed(wins.to(at::kInt), Grad::Local);
    return at::where(wins, g / winners, at::zeros({}, g.options()));
  }

  [[nodiscard]] at::Tensor gradient(const Tensors& grads, const Tensors& saved) const {
    const at::Tensor& g = grads[0];
    switch (forward) {
      case Collective::AllGather:
        return piece_of(g, sizes);
      case Collective::AllGatherList: {
        Tensors flat;
        for (const at::Tensor& each : grads) flat.push_back(each.flatten());
        return piece_of(at::cat(flat), sizes);
      }
      case Collective::Broadcast: {
        Sizes runs(group->size());
        runs[root] = g.numel();
        return piece_of(g.flatten(), runs);
      }
      case Collective::Split:
        return whole_of(g, Grad::Local);
      case Collective::ReduceScatter: {
        const at::Tensor whole = whole_of(g, Grad::Sum);
        return through_op(whole, saved[0],
                          saved[1].defined() ? whole_of(saved[1].detach(), Grad::Sum) : saved[1]);
      }
      case Collective::AllReduce:
        return through_op(sums()
                              ? summed(g, Grad::Sum)
                              : call({.collective = Collective::SumGrad, .x = g, .trusted = true}),
                          saved[0], saved[1]);
      case Collective::SumGrad:
        return summed(g, Grad::Local);
      case Collective::AllToAll:
        return call({.collective = Collective::AllToAll,
                     .x = g,
                     .dim = cat_dim,
                     .cat_dim = dim,
                     .sizes = recv_sizes,
                     .recv_sizes = sizes});
      case Collective::Scatter:
        return call(
            {.collective = Collective::Gather, .x = g, .dim = dim, .root = root, .sizes = sizes});
      case Collective::Gather:
        return call(
            {.collective = Collective::Scatter, .x = g, .dim = dim, .root = root, .sizes = sizes});
    }
    return {};
  }

  Tensors operator()(const Tensors& grads, const Tensors& saved) const {
    const at::Tensor g = gradient(grads, saved);
    if (input_shape.empty()) return {at::Tensor()};
    const at::IntArrayRef shape = input_shape[0];
    if (g.numel() > 0) return {g.sizes() == shape ? g : g.reshape(shape)};
    // An input that added nothing, of whatever shape. Its zeros still hang on `g`, so that a second
    // backward from them joins the other ranks'.
    return {at::real(g.sum()).expand(shape)};
  }
};

void issue(Call& call) {
  call.grad_mode = at::GradMode::is_enabled() && !call.has_backward.has_value();
  call.traces = Trace::running();
}

std::string node_name(Collective collective) {
  return text("anyshard::", collective_name(collective), "_backward");
}

// The part of a call that belongs to autograd. It runs on the caller's thread.
void finish(const GroupPtr& group, const Call& call, CallId id, std::optional<uint64_t> sequence,
            Result& result) {
  const at::AutoGradMode as_issued(call.grad_mode);
  if (result.needs_grad && call.grad_mode) {
    if (call.collective == Collective::SumGrad) {
      // A trusted result is never written to, and as a view it would keep its own holder alive.
      result.tensor = call.trusted ? call.x.detach() : alias_for_node(call.x);
    }
    Undo undo{group,          id,           call.caller,       call.collective,
              call.op,        call.grad,    call.root,         result.dim,
              result.cat_dim, result.sizes, result.recv_sizes, call.origin};
    if (call.x.defined()) undo.input_shape.emplace_back(call.x.sizes());
    Tensors saved(2);
    if (call.op == Op::Max || call.op == Op::Min) {
      const bool overwritten = call.out.defined() && call.out.is_alias_of(call.x);
      saved = {overwritten ? call.x.detach().clone() : call.x, result.tensor};
    }
    record(call.x, result.list.empty() ? at::TensorList(result.tensor) : result.list,
           {node_name(call.collective), std::move(undo), std::move(saved), sequence});
  }
  if (!call.out.defined()) return;
  if (!result.tensor.is_same(call.out)) {
    result.tensor = call.out.copy_(result.tensor);
  } else if (!call.out.is_inference()) {
    call.out.unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace

Result collective(const GroupPtr& group, Call call) {
  issue(call);
  if (call.collective == Collective::SumGrad && !call.problem && call.x.defined() &&
      !call.has_backward.value_or(false) &&
      (!call.grad_mode || (call.trusted && !call.x.requires_grad()))) {
    return {.tensor = call.x};
  }
  CallId id = 0;
  Result result = group->in_turn([&] {
    if (!call.trusted) {
      id = group->next_call();
    } else if (wants_grad(call.x)) {
      id = group->next_local_call();
    }
    return run(*group, call);
  });
  finish(group, call, id, std::nullopt, result);
  return result;
}

Pending::Pending(GroupPtr group, Call call)
    : group_(std::move(group)),
      id_(group_->next_call()),
      sequence_(at::sequence_number::get_and_increment()) {
  issue(call);
  call_ = std::make_shared<const Call>(std::move(call));
  auto task = std::make_shared<std::packaged_task<Result()>>(
      [&group = *group_, call = call_, inference = c10::InferenceMode::is_enabled()] {
        const c10::InferenceMode as_issued(inference);
        return run(group, *call);
      });
  future_ = task->get_future().share();
  if (is_on_device(*call_)) {
    group_->in_turn(std::ref(*task));  // the user's backend may be used from this thread only
  } else {
    group_->submit([task] { (*task)(); });
  }
}

bool Pending::is_completed() const {
  return future_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

const Result& Pending::wait() {
  while (future_.wait_for(Patience::kCheckEvery) != std::future_status::ready) check_interrupt();
  const std::scoped_lock lock(mutex_);
  if (!result_) {
    Result result = future_.get();
    finish(group_, *call_, id_, sequence_, result);
    result_ = std::move(result);
  }
  return *result_;
}

}  // namespace anyshard
