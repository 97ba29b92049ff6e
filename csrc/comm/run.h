// Runs a call at its pace, at once or in the background.
#pragma once

#include "comm/call.h"
#include "comm/group.h"

namespace anyshard {

// Calls `count` once the call has its place among the group's calls.
Result run(Group& group, const Call& call, c10::function_ref<void()> count);

// `on_this_thread` is for a call that uses the group's own backend, or may turn out to. The result
// is ready when the host has nothing left to do. Its route, if any, tells about the device.
std::shared_future<Result> start(Group& group, std::shared_ptr<const Call> call,
                                 bool on_this_thread);

// Waits until every synchronous call that went ahead has been reviewed, and throws if the ranks
// disagreed.
void await_reviews(Group& group);

}  // namespace anyshard
