#include "autograd/collectives.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/engine.h>

#include "autograd/backward_pass.h"
#include "autograd/device_pass.h"
#include "comm/collectives/nest.h"
#include "comm/device/backend_route.h"
#include "comm/handshake/pace.h"
#include "comm/run.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

// What the backward of a collective needs to know of its forward call. Each backward is made of
// differentiable collectives, so higher derivatives need no code of their own.
struct Undo {
  Link link;
  CallId id;
  SymCall forward;                      // without its tensor
  std::optional<SymSizes> input_shape;  // none where this rank passed None
  at::Device input_device;              // an input that added nothing may be on another

  [[nodiscard]] at::Tensor call(const SymCall& back) const {
    if (back.collective == Collective::SumGrad && !at::GradMode::is_enabled()) return back.x;
    if (link.uses_operators()) return call_operator_in_backward(link, back);
    Call call = back.concrete(link);
    call.undoes = id;
    call.trusted = !moves_data(back.collective);
    return collective(link.group, std::move(call)).tensor;
  }

  // The shape of this rank's input, which only the operator form of backward needs. A gathered
  // scalar counts as a vector of length 1.
  [[nodiscard]] SymSizes own_shape() const {
    return input_shape && !input_shape->empty() ? *input_shape : SymSizes{1};
  }

  [[nodiscard]] bool is_root() const { return link.group->rank() == forward.root; }

  // Every rank used the whole, so a piece's gradient is the sum of their slices, or this rank's.
  [[nodiscard]] at::Tensor piece_of(const at::Tensor& g, const SymSizes& runs,
                                    const SymSizes& shape) const {
    return call(
        {.collective = forward.grad == Grad::Sum ? Collective::ReduceScatter : Collective::Split,
         .x = g,
         .shape = shape,
         .dim = forward.dim,
         .sizes = runs});
  }

  [[nodiscard]] at::Tensor whole_of(const at::Tensor& g, Grad how) const {
    return call({.collective = Collective::AllGather,
                 .x = g,
                 .shape = own_shape(),
                 .dim = forward.dim,
                 .sizes = forward.sizes,
                 .grad = how});
  }

  [[nodiscard]] at::Tensor same_shape(Collective which, const at::Tensor& g, Grad how) const {
    return call({.collective = which, .x = g, .shape = g.sym_sizes().vec(), .grad = how});
  }

  // Turns the gradient of a reduction into the gradient of this rank's input. A maximum or minimum
  // also needs the reduced values, to see which ranks had them.
  [[nodiscard]] at::Tensor through_op(const at::Tensor& g, const at::Tensor& x,
                                      const at::Tensor& reduced) const {
    if (forward.op == Op::Sum) return g;
    if (forward.op == Op::Avg) return g / link.group->size();
    const at::Tensor wins = x.detach().eq(reduced.detach()) | x.detach().isnan();
    const at::Tensor winners = same_shape(Collective::AllReduce, wins.to(at::kInt), Grad::Local);
    return at::where(wins, g / winners, 0);
  }

  [[nodiscard]] at::Tensor gradient(const Tensors& grads, const Tensors& saved) const {
    const at::Tensor& g = grads[0];
    switch (forward.collective) {
      case Collective::AllGather:
        return piece_of(g, *forward.sizes, own_shape());
      case Collective::AllGatherList: {
        Tensors flat;
        for (const at::Tensor& each : grads) flat.push_back(each.flatten());
        return piece_of(at::cat(flat), *forward.sizes, {});
      }
      case Collective::Broadcast: {
        SymSizes runs(link.group->size(), 0);
        runs[forward.root] = g.sym_numel();
        return piece_of(g.flatten(), runs, {runs[link.group->rank()]});
      }
      case Collective::Split:
        return whole_of(g, Grad::Local);
      case Collective::ReduceScatter: {
        const at::Tensor whole = whole_of(g, Grad::Sum);
        return through_op(whole, saved[0],
                          saved[1].defined() ? whole_of(saved[1].detach(), Grad::Sum) : saved[1]);
      }
      case Collective::AllReduce:
        return through_op(forward.grad == Grad::Sum
                              ? same_shape(Collective::AllReduce, g, Grad::Sum)
                              : same_shape(Collective::SumGrad, g, Grad::Unsaid),
                          saved[0], saved[1]);
      case Collective::SumGrad:
        return same_shape(Collective::AllReduce, g, Grad::Local);
      case Collective::AllToAll:
        return call({.collective = Collective::AllToAll,
                     .x = g,
                     .shape = own_shape(),
                     .dim = forward.cat_dim,
                     .cat_dim = forward.dim,
                     .sizes = forward.recv_sizes,
                     .recv_sizes = forward.sizes});
      case Collective::Scatter:
      case Collective::Gather: {
        const bool gathers = forward.collective == Collective::Scatter;
        SymSizes shape = own_shape();
        if (gathers && !is_root() && link.uses_operators()) shape[forward.dim] = 0;
        return call({.collective = gathers ? Collective::Gather : Collective::Scatter,
                     .x = g,
                     .shape = shape,
                     .dim = forward.dim,
                     .root = forward.root,
                     .sizes = forward.sizes});
      }
      default:  // no collective of this file
        return {};
    }
  }

  Tensors operator()(const Tensors& grads, const Tensors& saved) const {
    using enum Collective;
    const Collective which = forward.collective;
    const bool all_hold_result =
        which == AllGather || which == AllGatherList || which == AllReduce || which == Broadcast;
    if (all_hold_result && forward.grad == Grad::Unsaid) {
      if (!link.uses_operators()) throw_unsaid_gradient(which);
      return {unsaid_gradient(grads[0], *input_shape, which)};
    }
    const at::Tensor g = gradient(grads, saved);
    if (!input_shape) return {at::Tensor()};
    const bool added_nothing = link.uses_operators()
                                   ? (which == Broadcast || which == Scatter) && !is_root()
                                   : g.numel() == 0;
    // An input that added nothing to the result may have any shape. Its zero gradient is still
    // computed from `g`, so that this rank takes part in the collectives of a second backward.
    if (added_nothing) return {at::real(g.sum()).to(input_device).expand_symint(*input_shape)};
    const bool fits = !link.uses_operators() && g.sym_sizes().equals(*input_shape);
    return {fits ? g : g.reshape_symint(*input_shape)};
  }
};

// `kept_input` has the values that the call's input had, for the adjoint of a maximum or minimum.
Adjoint adjoint_of(Link link, CallId id, SymCall call, const at::Tensor& kept_input,
                   const at::Tensor& result) {
  std::optional<SymSizes> input_shape;
  if (call.x.defined()) input_shape = call.x.sym_sizes().vec();
  const at::Device input_device = call.x.defined() ? call.x.device() : at::kCPU;
  Tensors saved(2);
  if (call.op == Op::Max || call.op == Op::Min) saved = {kept_input, result};
  std::string name = text("anyshard::", collective_name(call.collective), "_backward");
  call.x.reset();
  link.settings.clear();
  link.shared.clear();
  return {std::move(name),
          Undo{std::move(link), id, std::move(call), std::move(input_shape), input_device},
          std::move(saved)};
}

// Lists the claims that this call's header will compare. In backward, a call on behalf of
// ShardedTensors also compares the claims of the whole pass.
void list_claims(const Group& group, Call& call) {
  if ((call.origin.digest == 0 && !call.shared) || call.trusted || call.claims) return;
  OpenClaims claims;
  call.shared ? claims.add(call.shared) : claims.add(group, call.origin);
  if (const auto pass = call.shared ? nullptr : BackwardPass::current()) {
    for (const Origin& origin : pass->origins()) claims.add(group, origin);
  }
  if (!claims.entries().empty()) call.claims = std::make_shared<OpenClaims>(std::move(claims));
}

// Starts copying the fingerprints of GPU tensors to the host. That cannot be done while a CUDA
// graph is captured, so earlier claims stay unchecked until after it.
void fetch_late_values(Call& call) {
  if (!call.claims || call.claims->late().empty()) return;
  if (is_capturing(call.claims->late()[0]->device())) {
    call.claims = nullptr;
  } else {
    LateValues::fetch(call.claims->late());
  }
}

void issue(const Group& group, Call& call) {
  group.check_not_barred();
  guard_device_pass(call.x);
  list_claims(group, call);
  fetch_late_values(call);
  call.grad_mode = at::GradMode::is_enabled() && !call.has_backward.has_value();
  call.traces = Trace::running();
  if (!call.nest || call.problem) return;
  try {
    pack_nest(group, call);
  } catch (...) {
    call.problem = std::current_exception();
  }
}

// Makes sure that no gradient comes from calls that the ranks disagree on. The first call of a
// backward pass waits for the other ranks, which shows if one is missing, and the end of the pass
// waits for all deferred checks.
void guard_backward(const GroupPtr& group, Call& call) {
  const int pass = torch::autograd::get_current_graph_task_id();
  if (pass < 0 || group->last_backward.exchange(pass) == pass) return;
  call.keeps_in_step = true;
  torch::autograd::Engine::get_default_engine().queue_callback([group] {
    try {
      await_deferred_checks(*group);
    } catch (...) {
      rethrow_for_torch();
      throw;
    }
  });
}

void finish_nest(const GroupPtr& group, const Call& call, CallId id,
                 std::optional<uint64_t> sequence, Result& result);

// Attaches the autograd node to a call's result. It runs on the caller's thread.
void finish(const GroupPtr& group, const Call& call, CallId id, std::optional<uint64_t> sequence,
            Result& result) {
  const at::AutoGradMode as_issued(call.grad_mode);
  if (call.claims) call.claims->close();
  if (group->size() > 1)
    keep_backward_on_this_thread(result.list.empty() ? result.tensor : result.list[0]);
  if (result.is_packed_nest) {
    finish_nest(group, call, id, sequence, result);
    return;
  }
  if (result.needs_grad && call.grad_mode) {
    if (call.collective == Collective::SumGrad) {
      // The user never gets the result of a trusted call, so it needs no guard against writes. It
      // must not be a view: a ShardedTensor caches this result, and a view would refer back to it
      // in a cycle.
      result.tensor = call.trusted ? call.x.detach() : alias_for_node(call.x);
    }
    const auto lengths = [](const Sizes& sizes) { return SymSizes(sizes.begin(), sizes.end()); };
    const bool overwritten = (call.op == Op::Max || call.op == Op::Min) && call.out.defined() &&
                             call.out.is_alias_of(call.x);
    Adjoint adjoint = adjoint_of(
        {.group = group, .caller = call.caller, .origin = {.digest = call.origin.digest}}, id,
        {call.collective,
         call.x,
         {},
         result.dim,
         result.cat_dim,
         call.root,
         lengths(result.sizes),
         lengths(result.recv_sizes),
         call.op,
         call.grad},
        overwritten ? call.x.detach().clone() : call.x, result.tensor);
    adjoint.sequence = sequence;
    record(call.x, result.list.empty() ? at::TensorList(result.tensor) : result.list,
           std::move(adjoint));
  }
  if (!call.out.defined()) return;
  if (!result.tensor.is_same(call.out)) {
    result.tensor = call.out.copy_(result.tensor);
  } else if (!call.out.is_inference()) {
    call.out.unsafeGetTensorImpl()->bump_version();
  }
}

// Each leaf gets the history that a gather of it alone would have.
void finish_nest(const GroupPtr& group, const Call& call, CallId id,
                 std::optional<uint64_t> sequence, Result& result) {
  auto [skeleton, leaves] = unpack_nests(*group, call, result);
  result = {.skeleton = std::move(skeleton)};
  for (size_t i = 0; i < leaves.size(); ++i) {
    Result& leaf = leaves[i].result;
    Call own{.collective = call.collective,
             .dim = leaf.dim,
             .root = call.root,
             .grad = call.grad,
             .grad_mode = call.grad_mode};
    if (call.nest) own.x = call.nest->leaves[i];
    if (leaves[i].left_to_backend) {
      own.sizes = leaf.sizes;
      own.keeps_in_step = true;
      leaf = collective(group, std::move(own));
    } else if (leaf.tensor.defined()) {
      // The leaves' ids count down from the top of this call's range, so they cannot collide with
      // those of calls that exchange nothing, which count up.
      const CallId part = id + Group::kLocalCalls - 1 - (i % (Group::kLocalCalls / 2));
      finish(group, own, part, sequence && call.nest ? std::optional(*sequence + i) : std::nullopt,
             leaf);
    }
    result.list.push_back(leaf.tensor);
    result.leaf_sizes.push_back(leaf.sizes);
  }
}

}  // namespace

void throw_unsaid_gradient(Collective forward) {
  TORCH_CHECK(false, "backward reached an ", collective_name(forward),
              " that was called without `grad`. Every rank holds its result, so two gradients "
              "are possible. Pass grad=\"sum\" if each rank has a loss of its own and the ranks' "
              "gradients are to be added, or grad=\"local\" if all ranks compute the same loss "
              "and each keeps its own gradient.");
}

void record_collective(const Link& link, const SymCall& call, const at::Tensor& result) {
  record(call.x, result, adjoint_of(link, kSomeCall, call, call.x, result));
}

Result collective(const GroupPtr& group, Call call) {
  std::optional<Untraced> untraced;
  // A rank compiles alone. What it would compare here, its graph compares as it runs.
  if (recording != 0 && call.collective == Collective::Compare) {
    return {.sizes = {static_cast<int64_t>(call.tally)}};
  }
  if (recording != 0 && !is_traced()) refuse_tracers("an exchange of numbers between the ranks");
  if (is_traced()) {
    if (!call.on_host && !call.problem) {
      SymCall symbolic = SymCall::of(call);
      return {.tensor = call_operator({group, call.caller, call.settings}, symbolic)};
    }
    // A call that only exchanges metadata, or reports an error, runs now and is not recorded.
    if (call.problem && is_traced_without_data()) std::rethrow_exception(call.problem);
    if (is_traced_without_data()) refuse_tracers("a call that discovers its sizes");
    untraced.emplace();
  }
  issue(*group, call);
  if (call.collective == Collective::SumGrad && !call.problem && call.x.defined() &&
      !call.has_backward.value_or(false) &&
      (!call.grad_mode || (call.trusted && !call.x.requires_grad()))) {
    return {.tensor = call.x};
  }
  if (group->spans_hosts() && !call.trusted && goes_by_backend(*group, call)) {
    guard_backward(group, call);
  }
  CallId id = 0;
  Result result = run(*group, call, [&] {
    if (!call.trusted) {
      id = group->next_call();
    } else if (wants_grad(call.x)) {
      id = group->next_local_call();
    }
  });
  finish(group, call, id, std::nullopt, result);
  return result;
}

at::Tensor all_reduce(const Link& link, const at::Tensor& x, Op op, Grad grad) {
  Call call = link.call();
  std::tie(call.collective, call.x, call.op, call.grad) =
      std::tuple(Collective::AllReduce, x, op, grad);
  return collective(link.group, std::move(call)).tensor;
}

Sizes compare(const GroupPtr& group, Call call) {
  static const auto* const nothing = new at::Tensor(at::detail::empty_cpu({}, at::kByte));
  call.collective = Collective::Compare;
  call.x = *nothing;
  call.on_host = true;
  return collective(group, std::move(call)).sizes;
}

void compare_origin(const GroupPtr& group, const Origin& origin, MeshDims dims,
                    const std::string& caller) {
  const auto claims = std::make_shared<OpenClaims>();
  claims->add(*group, origin, dims);
  compare(group, {.caller = caller, .origin = {.digest = 1}, .claims = claims});
}

Pending::Pending(GroupPtr group, Call call, bool uses_accelerator)
    : group_(std::move(group)), sequence_(at::sequence_number::get_and_increment()) {
  issue(*group_, call);
  id_ = group_->next_call();
  call.async = true;
  bool on_this_thread = goes_by_backend(*group_, call) || (uses_accelerator && learns_device(call));
  for (const at::Tensor& leaf : call.nest ? call.nest->leaves : Tensors()) {
    at::sequence_number::get_and_increment();  // for its node
    on_this_thread = on_this_thread ||
                     group_->backend_carries(leaf.defined() ? leaf.device() : at::kCPU) ||
                     (uses_accelerator && (!leaf.defined() || leaf.numel() == 0));
  }
  call_ = std::make_shared<const Call>(std::move(call));
  future_ = start(*group_, call_, on_this_thread);
  if (!on_this_thread || !(call_->nest || learns_device(*call_))) return;
  // Each GPU tensor in a nest is gathered by a call of its own, which must be issued now to keep
  // the order of calls the same on all ranks.
  try {
    while (!ends_within(future_, Patience::kCheckEvery)) check_interrupt();
    if (future_.get().is_packed_nest) wait();
  } catch (...) {
    rethrow_if_interrupt();  // `wait` throws any other again
  }
}

bool Pending::is_completed() const {
  if (!ends_within(future_)) return false;
  try {
    const auto& route = future_.get().route;
    return !route || route->has_ended();
  } catch (...) {
    return true;  // and `wait` throws it
  }
}

const Result& Pending::wait() {
  while (!ends_within(future_, Patience::kCheckEvery)) check_interrupt();
  const std::scoped_lock lock(mutex_);
  if (const auto& route = future_.get().route) route->join();
  if (!result_) {
    Result result = future_.get();
    finish(group_, *call_, id_, sequence_, result);
    result_ = std::move(result);
  }
  return *result_;
}

}  // namespace anyshard
