// What each rank tells the others at the start of a call.
#pragma once

#include <cstddef>
#include <string>

#include "kernels/reduction.h"
#include "layout/shape.h"

namespace anyshard {

enum class Collective : uint8_t {
  AllGather,
  AllGatherList,
  AllReduce,
  ReduceScatter,
  AllToAll,
  Scatter,
  Gather,
  Broadcast,
  Split,
  SumGrad,
  Compare,  // only headers, for their origins and tallies
  Listed,   // of the backend: each rank lists what it sends to, and expects from, each other
  Shift,    // this and the rest are between pairs
  Send,
  Recv,
};
const char* collective_name(Collective collective);
constexpr bool moves_data(Collective collective) {
  return collective != Collective::Split && collective != Collective::SumGrad &&
         collective != Collective::Compare;
}

// Whether `sizes` says what one rank sends, so that it differs between the ranks.
constexpr bool has_own_sizes(Collective collective) {
  return collective == Collective::AllToAll || collective == Collective::Listed;
}

// The `grad` argument.
enum class Grad : uint8_t { Unsaid, Sum, Local };
const char* grad_name(Grad grad);

// From the words that users pass. They throw std::invalid_argument for any other.
Grad grad_named(std::string_view word);
Op op_named(std::string_view word);

// Names a forward call alike on every rank. 0 is no call.
using CallId = uint64_t;
// A compiled backward does not know which call it undoes, and matches any other backward.
constexpr CallId kSomeCall = UINT64_MAX;

// The fixed-size part of a header. It has no padding and no bool, so it can be copied from a peer's
// bytes without undefined behaviour.
struct Facts {
  CallId undoes = 0;
  uint64_t checksum = 0;      // of values that all ranks must share
  uint64_t sizes_digest = 0;  // of all of `sizes`, of which a header holds only the first
  uint64_t tally = 0;         // a number of this rank's own, whose meaning is the call's business
  uint64_t claims = 0;        // the digest of the open ones: see origin.h
  int32_t dim = 0;
  int32_t cat_dim = 0;
  int32_t root = 0;
  Collective collective = Collective::AllGather;
  Op op = Op::Sum;
  Grad grad = Grad::Unsaid;
  uint8_t flags = 0;
  int8_t dtype = 0;
  int8_t device = 0;
  int8_t out_dtype = 0;
  int8_t out_device = 0;
  uint32_t origin = 0;  // the digest of the ShardedTensors that the call serves, if it serves any
};

struct Header : Facts {
  enum Flag : uint8_t {
    kRefused = 1,  // this rank's own arguments are invalid, and `note` says how
    kNeedsGrad = 2,
    kHasInput = 4,
    kHasOut = 8,
    kCompiled = 16,  // its graph is fixed, so it cannot grow a node for another rank's sake
    kAhead = 32,     // the backend already has its payload, so a disagreement cannot be undone
    kNested = 64,    // its input is a packed nest, whose first `tally` bytes describe the leaves
    kFinal = 128,    // of a message: see SwapCall::is_final
  };
  static constexpr int64_t kMostDims = 64;
  static constexpr int64_t kMostCaller = 64;
  static constexpr int64_t kMostNote = 512;

  Shape shape;
  Shape out_shape;
  Sizes sizes;  // empty where left out
  Sizes recv_sizes;
  std::string caller;  // the function that the user called, where it is not the collective
  std::string note;    // unless refused, the caller's settings, which must agree

  [[nodiscard]] bool has(Flag flag) const { return (flags & flag) != 0; }

  // The most bytes that `encode` writes in a group of this size.
  static int64_t capacity(int64_t ranks);

  // Lists and texts that are too long are cut short, and then it gives false.
  bool encode(int64_t ranks, std::vector<std::byte>& bytes) const;

  // Reads a peer's bytes, which are not trusted. Returns false if `encode` could not have written
  // them.
  [[nodiscard]] bool decode(std::span<const std::byte> bytes);
  [[nodiscard]] bool is_valid() const;
};

}  // namespace anyshard
