// The collectives, below autograd.
#pragma once

#include "comm/handshake/meeting.h"

namespace anyshard {

Result meet(Meeting& meeting, const Call& call);

// Runs `body` with the error handling that every collective has, for one that is defined in another
// file.
Result meet(Meeting& meeting, c10::function_ref<Result()> body);

// Throws unless `root`, the argument called `name`, is one of the group's ranks.
void check_root(const char* name, int64_t root, int64_t ranks);

}  // namespace anyshard
