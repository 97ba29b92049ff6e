// Runs a call, at once or in the background, with its headers compared when pace.h says.
#pragma once

#include "comm/call.h"
#include "comm/group.h"

namespace anyshard {

// Runs a synchronous call. It calls `count` once the call's place in the group's order is fixed.
Result run(Group& group, const Call& call, c10::function_ref<void()> count);

// Starts an asynchronous call. `on_this_thread` launches it from the caller's thread, as NCCL
// needs. The future is ready when the host's part is done, and the result's `route`, if any, tells
// when the GPU's is.
std::shared_future<Result> start(Group& group, std::shared_ptr<const Call> call,
                                 bool on_this_thread);

// Waits for the deferred checks of all synchronous calls so far, and throws if the ranks disagreed
// in one.
void await_deferred_checks(Group& group);

}  // namespace anyshard
