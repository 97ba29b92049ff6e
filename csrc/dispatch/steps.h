// What a rule has decided, and the cache of those decisions. python/anyshard/_sharded/step.py has
// the same types, and says what each field means.
#pragma once

#include <ATen/core/DimVector.h>

#include "autograd/link.h"
#include "dispatch/invocation.h"

namespace anyshard::dispatch {

enum class Kind : uint8_t {
  kNew,
  kView,
  kWrite,
  kWhole,
  kPlain,
  kConstant,
  kSame,
  kComposite,
  kRebind
};

// These two are in python/anyshard/_sharded/tracking.py.
enum class Use : uint8_t {
  kIgnored,
  kByValue,
  kShape,
  kRead,
  kReplica,
  kUpdated,
  kPartlyOverwritten,
  kOverwritten
};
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
  // A result that a step of kind kWhole has given before.
  struct Seen {
    at::DimVector sizes, strides;
    py::object spec;
  };

  // From the pieces of all operands.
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

size_t count_steps();
// Whoever changes the table of rules calls this.
void forget_steps();
int64_t times_forgotten();

}  // namespace anyshard::dispatch
