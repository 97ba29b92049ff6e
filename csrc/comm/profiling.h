// The events that torch.profiler shows. Each lasts as long as its object, and has its numbers as
// keyword inputs, which the profiler keeps under record_shapes=True.
#pragma once

#include <ATen/record_function.h>

#include "comm/call.h"
#include "comm/group.h"

namespace anyshard {

// Starts an event only if a profiler is listening, since creating one is a noticeable part of a
// small call.
inline bool starts(std::unique_ptr<at::RecordFunction>& event) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
  if (callbacks) event = std::make_unique<at::RecordFunction>(*std::move(callbacks));
  return event != nullptr;
}

// "anyshard:all_reduce" and its like, as c10d has "gloo:all_reduce". It includes the wait for the
// other ranks.
class ProfiledCall {
 public:
  ProfiledCall(const Group& group, const Call& call) {
    if (!group.is_real || call.trusted || !starts(event_)) return;
    const std::unordered_map<std::string, c10::IValue> numbers{
        {"bytes", call.x.defined() ? call.x.numel() * call.x.element_size() : 0},
        {"ranks", group.size()}};
    const std::vector<c10::IValue> inputs{call.x};
    const std::string name = std::string("anyshard:") + collective_name(call.collective);
    event_->before(name, &inputs, &numbers);
  }

 private:
  std::unique_ptr<at::RecordFunction> event_;
};

// Within a call, once the headers have told how much arrives.
class ProfiledTransfer {
 public:
  ProfiledTransfer(const Group& group, int64_t received_bytes) {
    if (!group.is_real || !starts(event_)) return;
    const std::unordered_map<std::string, c10::IValue> numbers{{"received_bytes", received_bytes}};
    event_->before("anyshard:transfer", &numbers);
  }

 private:
  std::unique_ptr<at::RecordFunction> event_;
};

}  // namespace anyshard
