#include "comm/handshake/pace.h"

#include <ATen/DeviceAccelerator.h>

namespace anyshard {
namespace {

bool needs_discovery(const Call& call) {
  switch (call.collective) {
    case Collective::AllGather:
    case Collective::Gather:
      // torch.empty(0) stands for a piece of any shape and dtype.
      return !call.sizes || (call.x.dim() == 1 && call.x.numel() == 0);
    case Collective::AllToAll:
      return !call.recv_sizes;
    case Collective::AllReduce:
    case Collective::ReduceScatter:
    case Collective::Split:
    case Collective::SumGrad:
      return false;
    default:
      return true;
  }
}

// The result needs a node if any rank's input needs a gradient, which only the headers tell.
bool may_need_a_node_for_others(const Call& call) {
  return call.grad_mode && !call.x.requires_grad() &&
         (call.x.is_floating_point() || call.x.is_complex());
}

}  // namespace

Pace pace_for(Group& group, const Call& call) {
  if (call.trusted) return Pace::Trusted;
  if (group.size() == 1 || call.problem || call.keeps_in_step || !call.x.defined() ||
      !goes_by_backend(group, call) || needs_discovery(call) || checks_every_call() ||
      (learns_device(call) && at::accelerator::deviceCount() > 0)) {
    return Pace::InStep;
  }
  if (call.async) return Pace::Ahead;  // it gets its node in wait(), after the deferred check
  return !may_need_a_node_for_others(call) && group.may_go_ahead() ? Pace::Ahead : Pace::InStep;
}

bool goes_by_backend(const Group& group, const Call& call) {
  return !call.on_host && group.backend_carries(call.x.defined() ? call.x.device() : at::kCPU);
}

bool learns_device(const Call& call) {
  return (call.collective == Collective::AllGather || call.collective == Collective::Gather) &&
         (!call.x.defined() || (call.x.is_cpu() && call.x.numel() == 0));
}

bool checks_every_call() {
  const char* check = std::getenv("ANYSHARD_CHECK");  // NOLINT(concurrency-mt-unsafe)
  return check != nullptr && std::string_view(check) == "1";
}

}  // namespace anyshard
