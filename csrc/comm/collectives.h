// The collectives, below autograd.
#pragma once

#include "comm/meeting.h"

namespace anyshard {

Result meet(Meeting& meeting, const Call& call);

// For a collective that is defined elsewhere.
Result meet(Meeting& meeting, c10::function_ref<Result()> body);

// That the argument called `name` is one of the group's ranks.
void check_root(const char* name, int64_t root, int64_t ranks);

}  // namespace anyshard
