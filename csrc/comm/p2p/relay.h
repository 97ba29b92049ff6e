// A channel's wire between hosts: its rings are in this process, and two threads carry their bytes
// over a Gloo communicator of the two ranks. Gloo's sends and receives can only be waited for, not
// polled, which is why each direction has a thread.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/p2p/channel.h"

namespace anyshard {

pairs::Wire relayed_wire(c10::intrusive_ptr<c10d::Backend> gloo);

}  // namespace anyshard
