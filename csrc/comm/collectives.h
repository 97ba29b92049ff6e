// The collectives, below autograd.
#pragma once

#include "comm/meeting.h"

namespace anyshard {

Result meet(Meeting& meeting, const Call& call);

}  // namespace anyshard
