// Where a ShardedTensor came from, as far as the ranks must agree on it.
//
// An origin has a digest of the operations that made the tensor, and **claims**: things that the
// program takes to be the same on all ranks, such as a plain operand, and that no collective has
// compared yet. Each collective that serves the tensor compares both. Neither belongs to a group,
// because one rank may compute something alone.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "comm/device/late_values.h"
#include "layout/shape.h"

namespace anyshard {

class Group;

// A bit for each mesh dimension.
using MeshDims = uint32_t;

// The groups of a mesh. Here they are only compared by address, and never called.
struct MeshGroups {
  std::vector<const Group*> groups;  // one for each mesh dimension
  const Group* everyone = nullptr;   // the one of all its ranks, once there is one
  Sizes lines;        // for each mesh dimension, a number that the ranks of this one's group share
  MeshDims dims = 0;  // those with several ranks

  [[nodiscard]] MeshDims dims_of(const Group& group) const;
};

constexpr MeshDims kAllDims = ~MeshDims{0};

struct Claim {
  enum Kind : uint8_t {
    kOperand,    // a plain tensor
    kParameter,  // one that lasts, so that its rounding errors may add up over a run
    kGradient,   // of a result that all ranks hold
    kReplica,    // a replicated ShardedTensor. It counts only if a rank has handed out its piece.
    kNumbers,    // the floats among an operation's arguments
    kWrite,      // that an operation wrote to the tensor, and with which numbers
    kDigest,     // of a tensor that is read, or that a backward starts from
    kEarlier,    // the sum of many older claims
    kShared,     // indices or class weights of a call on plain tensors
  };

  Kind kind = kOperand;
  bool is_of_values = false;  // of a plain tensor or a gradient, or of a sum that has one
  bool is_handed_out = false;
  // Whether this is the claim of `x[index] = value`. One rank may make that alone, if no other
  // holds any of `x[index]`.
  bool is_assignment = false;
  bool may_be_alone = false;
  uint64_t key = 0;    // the same for the claims that correspond on two ranks
  Fingerprint values;  // only their outline, where they are `late`
  LatePtr late;
  double count = 1;      // of the claims that it stands for
  uint64_t subject = 0;  // tells this rank's parameters apart

  // For the error's message.
  const std::string* operation = nullptr;
  int operand = 0;  // counted from 1, or 0 where that means nothing
  const void* data = nullptr;
  c10::SmallVector<int64_t, 4> shape;
};

// The claim with its GPU fingerprint filled in, now that it has reached the host.
Claim with_values(Claim claim, const LateValues::Values& values);

// Returns a pointer to a copy of `text` that is never freed.
const std::string* interned(const std::string& text);

// One claim, or several joined. Tensors share these, so a comparison counts for all that have it.
struct Claims;
using ClaimsPtr = std::shared_ptr<const Claims>;
struct Claims {
  // The mesh dimensions along which something here has yet to be compared.
  mutable std::atomic<MeshDims> open = 0;
  int depth = 0;
  c10::SmallVector<ClaimsPtr, 4> parts;
  std::optional<Claim> claim;
};

ClaimsPtr claimed(Claim claim, MeshDims dims);

// All the claims of `parts`, usually in constant time. After about a hundred operations with no
// collective, the older claims are merged into one, which bounds their memory.
ClaimsPtr joined(c10::ArrayRef<ClaimsPtr> parts);

// The same claims, to be checked only along the mesh dimensions `dims`.
ClaimsPtr restricted(const ClaimsPtr& claims, MeshDims dims);

// For a pickle: merges the claims into one for each set of mesh dimensions, and leaves out those of
// replicated ShardedTensors. GPU fingerprints are merged separately, and the host waits for them.
std::vector<ClaimsPtr> summaries_of(const ClaimsPtr& claims);

// Those of the mesh dimensions `dims` along which a tensor's values are still unchecked. Claims
// about numbers and writes do not count.
MeshDims open_values(const ClaimsPtr& claims, MeshDims dims);

// The part of an origin that belongs to a tensor's memory, and so is shared with its views.
struct Lineage {
  ClaimsPtr claims;
  MeshDims spanned = 0;        // along which it, or anything that went into it, was cut or partial
  MeshDims data_parallel = 0;  // along which DDP keeps a parameter that went into it

  void add(const Lineage& other);
};

struct Origin {
  std::shared_ptr<const MeshGroups> mesh;
  uint32_t digest = 0;  // 0 for a call that serves no ShardedTensor
  Lineage lineage;

  // The mesh dimensions along which ranks must hold the same values, or pieces of them. Along the
  // others the ranks are data-parallel, and may each have their own batch.
  [[nodiscard]] MeshDims shared_dims() const;
};

// The claims that one collective compares.
class OpenClaims {
 public:
  struct Entry {
    const Claim* claim;
    MeshDims dims;  // just 1, where the group is that of a single mesh dimension
  };

  // Adds the unchecked claims of `origin`, along those of `dims` that `group` spans.
  void add(const Group& group, const Origin& origin, MeshDims dims = kAllDims);

  // Adds the unchecked ones of these claims, which must hold on all the group's ranks.
  void add(const ClaimsPtr& claims);

  [[nodiscard]] c10::ArrayRef<Entry> entries() const { return entries_; }
  // For each mesh dimension, the first rank of this rank's group along it. Empty unless the
  // collective's group spans several mesh dimensions.
  [[nodiscard]] const Sizes& lines() const { return lines_; }
  // A hash of the claims, or 0 if there are none. Ranks with the same hash need compare no further.
  [[nodiscard]] uint64_t digest() const { return digest_; }

  [[nodiscard]] c10::ArrayRef<LatePtr> late() const { return late_; }
  // Waits for the GPU fingerprints, and returns only the claims that have one. It calls `check`
  // while it waits.
  [[nodiscard]] OpenClaims as_arrived(c10::function_ref<void()> check) const;

  // Marks the claims as checked, once the ranks have agreed on them.
  void close() const;

 private:
  void add_open(const ClaimsPtr& root, MeshDims dims, bool is_one_line);

  c10::SmallVector<ClaimsPtr, 2> roots_;
  std::vector<LatePtr> late_;
  c10::SmallVector<std::pair<const Claims*, MeshDims>, 32> visited_;
  c10::SmallVector<Entry, 16> entries_;
  Sizes lines_;
  uint64_t digest_ = 0;
};

}  // namespace anyshard
