// The rounds in which keys go round the ranks that share a sequence.
//
// At step t a rank sends to the one t places on, and only the keys that some query there attends
// to. A step is split into rounds, so that no rank holds more than a few blocks of others' keys.
#pragma once

#include "layout/plan.h"
#include "layout/visibility.h"

namespace anyshard {

struct Ring {
  struct Round {
    int64_t to = 0;  // ranks of the mesh
    int64_t from = 0;
    Spans sent;      // positions in this rank's piece
    Spans received;  // global positions
  };

  Visibility visibility;
  Spans queries;  // that this rank holds
  Spans keys;
  std::vector<Round> rounds;  // as many on every rank
};

// Where one operand's sequence lies.
struct Positions {
  int64_t dim = 0;
  int64_t length = 0;
  Cuts cuts;
};

// Keys travel along `mesh_dims`, in blocks of a quarter of the longest piece, or `least_block`.
Ring plan_ring(Ints mesh, Ints coordinates, Ints mesh_dims, const Positions& queries,
               const Positions& keys, Visibility visibility, int64_t least_block);

}  // namespace anyshard
