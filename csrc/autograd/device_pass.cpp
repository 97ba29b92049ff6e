#include "autograd/device_pass.h"

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/engine.h>

#include "autograd/node.h"
#include "comm/device/audits.h"

namespace anyshard {
namespace {

// The pass's final callback owns this, so it is also freed after an error.
struct DevicePass {
  std::shared_ptr<void> interrupts = watch_interrupts();
  std::atomic<bool> has_ended = false;
};

}  // namespace

void keep_backward_on_this_thread(const at::Tensor& result) {
  if (result.defined() && !result.is_cpu() && !result.is_meta() &&
      torch::autograd::get_current_graph_task_id() < 0) {
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  }
}

void guard_device_pass(const at::Tensor& x) {
  if (!x.defined() || x.is_cpu() || torch::autograd::get_current_graph_task_id() < 0) return;
  thread_local std::weak_ptr<DevicePass> outermost;
  if (const auto running = outermost.lock(); running && !running->has_ended) return;
  const auto pass = std::make_shared<DevicePass>();
  outermost = pass;
  torch::autograd::Engine::get_default_engine().queue_callback([pass] {
    pass->has_ended = true;
    try {
      await_verdicts();
    } catch (...) {
      rethrow_for_torch();
      throw;
    }
  });
}

}  // namespace anyshard
