// The collectives, below autograd.
#pragma once

#include "comm/call.h"
#include "comm/group.h"

namespace anyshard {

// The caller holds the group's turn.
Result run(Group& group, const Call& call);

}  // namespace anyshard
