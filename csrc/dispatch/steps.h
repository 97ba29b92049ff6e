// What a rule has decided, and the cache of those decisions. python/anyshard/_sharded/core/step.py
// has the same Step, and says what each field means.
#pragma once

#include <ATen/core/DimVector.h>

#include "autograd/link.h"
#include "dispatch/invocation.h"

namespace anyshard::dispatch {

// What the executor makes of a step's local call. Python has it as `Kind.NEW` and so on.
enum class Kind : uint8_t {
  kNew,        // `result` is its spec or a function from its piece to that, or a tuple of those
  kView,       // `result` is the spec of a tensor on the memory of the first operand
  kWrite,      // the first operand was written to, and `result` is its new spec or None
  kWhole,      // all results are replicated, with whatever shapes they turn out to have
  kPlain,      // the result stays a plain tensor
  kConstant,   // there is no call, and `result` is the answer
  kSame,       // there is no call, and the first operand is the result
  kComposite,  // the call gets the ShardedTensors themselves, and is made of other operations
  kRebind,     // the same call again, in the form that _torch/arguments.py gives it
  kCopy        // torch gives a view, but it has to be a copy: core/copies.py makes it a composite
};

// What a call does with an operand, which decides what the ranks must agree on about it.
enum class Use : uint8_t {
  kIgnored,
  kByValue,  // a replicated scalar of another mesh, which counts as a plain tensor
  kShape,    // its values are not read
  kRead,
  kReplica,  // read, and replicated, beside an operand that is sharded
  kUpdated,
  kPartlyOverwritten,  // a plain one may be uninitialised, so it is not compared
  kOverwritten
};

// The fields of Tracking in python/anyshard/_sharded/core/tracking.py.
struct Tracking {
  const std::string* name = nullptr;
  uint32_t name_digest = 0;
  std::shared_ptr<const MeshGroups> mesh;
  MeshDims spanned = 0;
  c10::SmallVector<Use, 8> uses;
  Tensors arrays;
  bool keeps_values = false;
  bool has_cut = false;
  bool is_assignment = false;
  bool may_be_alone = false;
};

struct Step {
  struct Route {
    py::object source, target;
    bool moves = false;
    bool may_remember = false;
    std::vector<GroupPtr> reducing;  // the groups over which the source has terms
    bool is_all_reduce = false;      // the move is just that, on one group, and needs no Python
    Op op = Op::Sum;
    std::vector<GroupPtr> sharing;  // the groups over which the gradient is summed
    uint64_t shared_mesh_dims = 0;  // the same, a bit for each
  };
  struct Placed {
    size_t operand;
    bool needs_detaching;
    bool is_fresh;
    std::shared_ptr<const Route> route;  // null where the operand serves as it is
  };
  // The shape and spec of a result that this step has given before, kept to save making the spec
  // again.
  struct Seen {
    at::DimVector sizes, strides;
    py::object spec;
  };

  // A direct call of ATen, which takes the pieces of all operands.
  using AtenCall = std::function<at::Tensor(std::span<const at::Tensor* const>)>;

  Kind kind = Kind::kNew;
  AtenCall aten_call;  // or null. It does what `call` does.
  py::object result;
  py::object call;       // null for the function that the user called
  py::object arguments;  // null for the user's own
  std::vector<Placed> placed;
  std::vector<size_t> written;
  py::object then;  // or null
  bool fits_any_lengths = false;

  std::optional<Tracking> tracking;
  mutable std::vector<Seen> seen;
};

using StepPtr = std::shared_ptr<const Step>;

// Null if the cache has none.
StepPtr cached_step(const Invocation& call);
// Asks the rule, and keeps its answer.
StepPtr decided_step(const Invocation& call);

// For benchmarks/shortcuts.py, which turns each off to measure what it saves.
inline bool skips_parsing = true;  // see patches/shortcuts.h
inline bool calls_aten = true;     // see aten_calls.h

size_t count_steps();
// Whoever changes the table of rules calls this.
void forget_steps();
int64_t times_forgotten();

}  // namespace anyshard::dispatch
