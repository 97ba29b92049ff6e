// The collectives, below autograd.
#pragma once

#include "comm/meeting.h"

namespace anyshard {

Result meet(Meeting& meeting, const Call& call);

// For a collective that is defined elsewhere.
Result meet(Meeting& meeting, c10::function_ref<Result()> body);

}  // namespace anyshard
