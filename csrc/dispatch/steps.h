// What a rule has decided, and the cache of those decisions. python/anyshard/_sharded/step.py has
// the same types, and says what each field means.
#pragma once

#include <ATen/core/DimVector.h>

#include "dispatch/invocation.h"

namespace anyshard::dispatch {

enum class Kind : uint8_t { kNew, kView, kWrite, kWhole, kPlain, kConstant, kComposite };
enum class Effect : uint8_t { kComputes, kKeepsValues, kUpdates, kOverwrites, kUntracked };

struct Step {
  struct Placed {
    size_t operand;
    py::object fields;     // for `prepare_operand`
    bool needs_preparing;  // it moves, or its gradient is summed
    bool needs_detaching;
    bool is_fresh;
  };
  // A result that a step of kind kWhole has given before.
  struct Seen {
    at::DimVector sizes, strides;
    py::object spec;
  };

  Kind kind = Kind::kNew;
  py::object result;
  py::object call;       // null for the function that the user called
  py::object arguments;  // null for the user's own
  std::vector<Placed> placed;
  std::vector<size_t> written;
  py::object then;  // or null

  Effect effect = Effect::kComputes;
  uint32_t name_digest = 0;
  mutable std::vector<Seen> seen;
};

using StepPtr = std::shared_ptr<const Step>;

// Null if the cache has none.
StepPtr cached_step(const Invocation& call);
// Asks the rule, and keeps its answer.
StepPtr decided_step(const Invocation& call);

size_t count_steps();
void forget_steps();

}  // namespace anyshard::dispatch
