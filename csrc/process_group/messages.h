// dist.send and dist.recv. As on Gloo, a send lasts until a receive has taken it. That is how both
// ranks learn of a mismatch.
#pragma once

#include "process_group/work.h"

namespace anyshard::backend {

c10::intrusive_ptr<c10d::Work> send(const GroupPtr& group, const Tensors& tensors, int64_t to,
                                    int tag);

// Without `from`, from any rank.
c10::intrusive_ptr<c10d::Work> receive(const GroupPtr& group, const Tensors& tensors,
                                       std::optional<int64_t> from, int tag);

}  // namespace anyshard::backend
