#include "comm/run.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ThreadLocalState.h>

#include "comm/collectives/collectives.h"
#include "comm/profiling.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

// The caller holds the group's turn, unless the call is trusted.
Result run_at(Pace pace, Group& group, const Call& call) {
  group.check_usable();
  const ProfiledCall profiled(group, call);
  Meeting meeting(group, call, pace);
  return meet(meeting, call);
}

std::shared_future<bool> post_deferred_check(Group& group, Call call, const Header& header) {
  // The caller may resize or free its tensors before the worker gets here.
  for (at::Tensor* tensor : {&call.x, &call.out}) {
    if (tensor->defined()) *tensor = at::detail::empty_meta(tensor->sizes(), tensor->scalar_type());
  }
  const auto deferred_check =
      std::make_shared<std::packaged_task<bool()>>([&group, call = std::move(call), header] {
        group.check_usable();
        Meeting meeting(group, call, Pace::DeferredCheck, nullptr, &header);
        try {
          return meet(meeting, call).needs_grad;
        } catch (const MismatchError& error) {
          // NCCL may hang on mismatched data, so that the caller never reaches the call that would
          // raise. Print the error now.
          if (!call.async) {
            TORCH_WARN("anyshard: ", error.what());
          }
          throw;
        }
      });
  std::shared_future<bool> verdict = deferred_check->get_future().share();
  group.submit([deferred_check] { (*deferred_check)(); });
  return verdict;
}

// Launches a call before its headers are compared. Returns nothing if this rank's own arguments are
// invalid, since the other ranks must then hear of it through a normal exchange.
std::optional<Result> run_ahead(Group& group, const Call& call) {
  group.check_usable();
  const ProfiledCall profiled(group, call);
  std::shared_future<bool> deferred_check;
  Meeting meeting(group, call, Pace::Ahead, [&](const Header& header) {
    deferred_check = post_deferred_check(group, call, header);
    // Gloo aborts the process if two ranks' lengths differ. So wait a moment for the check: the
    // last rank to arrive then sees a mismatch, and launches nothing.
    if (call.async && backend_blocks_host(group, call.x.device()) &&
        ends_within(deferred_check, Patience::kCheckEvery)) {
      deferred_check.get();
    }
  });
  try {
    Result result = meet(meeting, call);
    if (!call.async && call.claims && !call.claims->late().empty())
      expect_audit_from(deferred_check);
    result.deferred_check = std::move(deferred_check);
    return result;
  } catch (...) {
    if (meeting.has_moved()) throw;
    return std::nullopt;
  }
}

void land(Group& group, BackendRoute& route) {
  const at::NoGradGuard below_autograd;
  try {
    route.land();
  } catch (...) {
    group.abandon_soon(message_of(std::current_exception()));
    throw;
  }
}

// The part of an asynchronous call that must be on the caller's thread. Gives the worker's part.
std::function<Result()> launch_here(Group& group, const Call& call) {
  try {
    Result launched = run(group, call, [] {});
    if (launched.route && !launched.route->blocks_host()) land(group, *launched.route);
    return [&group, result = std::move(launched)]() mutable {
      if (result.deferred_check.valid()) result.needs_grad = result.deferred_check.get();
      if (result.route) land(group, *result.route);
      return std::move(result);
    };
  } catch (...) {
    rethrow_if_interrupt();
    return [error = std::current_exception()]() -> Result { std::rethrow_exception(error); };
  }
}

}  // namespace

Result run(Group& group, const Call& call, c10::function_ref<void()> count) {
  const Pace pace = pace_for(group, call);
  if (pace == Pace::Trusted) {
    count();
    return run_at(pace, group, call);
  }
  if (pace == Pace::Ahead) {
    if (std::optional<Result> result = run_ahead(group, call)) {
      count();
      return *std::move(result);
    }
  }
  return group.in_turn([&] {
    count();
    return run_at(Pace::InStep, group, call);
  });
}

std::shared_future<Result> start(Group& group, std::shared_ptr<const Call> call,
                                 bool on_this_thread) {
  std::function<Result()> rest = [&group, call] { return run_at(Pace::InStep, group, *call); };
  if (on_this_thread) rest = launch_here(group, *call);
  // Pass the caller's thread-local state to the worker, so that the profiler sees the call there.
  const auto profiled = at::hasCallbacks() ? std::make_shared<at::ThreadLocalState>() : nullptr;
  const auto task = std::make_shared<std::packaged_task<Result()>>(
      [rest = std::move(rest), call = std::move(call), profiled,
       inference = c10::InferenceMode::is_enabled()] {
        std::optional<at::ThreadLocalStateGuard> as_profiled;
        if (profiled) as_profiled.emplace(*profiled);
        const c10::InferenceMode as_issued(inference);
        return rest();
      });
  std::shared_future<Result> result = task->get_future().share();
  group.submit([task] { (*task)(); });
  return result;
}

void await_deferred_checks(Group& group) {
  if (group.spans_hosts()) group.in_turn([&] { group.check_usable(); });
}

}  // namespace anyshard
