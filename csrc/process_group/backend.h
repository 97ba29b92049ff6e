// init_process_group("anyshard"): a group's transport and channels as a torch.distributed backend.
#pragma once

#include "autograd/link.h"

namespace anyshard::backend {

// Makes another backend, once all its ranks have connected. The bindings set it.
inline c10::intrusive_ptr<c10d::Backend> (*create_backend)(
    const c10::intrusive_ptr<c10d::Store>& store, int64_t rank, int64_t size,
    std::chrono::milliseconds timeout) = nullptr;

// The ranks of `group` have connected.
c10::intrusive_ptr<c10d::Backend> make_backend(GroupPtr group);

// Null for any other backend.
GroupPtr group_of(c10d::Backend& backend);

}  // namespace anyshard::backend
