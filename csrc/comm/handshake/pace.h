// When a call's headers are compared.
#pragma once

#include "comm/call.h"
#include "comm/group.h"

namespace anyshard {

enum class Pace : uint8_t {
  InStep,         // before anything moves
  Trusted,        // never: the call moves nothing, and its arguments are known to agree
  Ahead,          // later, on the group's worker. The backend gets the payload at once.
  DeferredCheck,  // now, for a call that went Ahead. It makes the same checks and moves nothing.
};

// Each rank may choose differently, since each exchanges exactly one header whatever it chooses.
Pace pace_for(Group& group, const Call& call);

// Whether this rank's own arguments say that the payload goes through the group's own backend.
bool goes_by_backend(const Group& group, const Call& call);

// Whether the rank adds nothing to a gather, and so learns the kind of device from the others.
bool learns_device(const Call& call);

// Whether ANYSHARD_CHECK is 1.
bool checks_every_call();

}  // namespace anyshard
