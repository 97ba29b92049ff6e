// The indices of one tensor dimension that a rank holds: those that all its mesh dimensions give
// it.
//
// Where one period divides another they are nested loops, so the cost follows the number of runs
// in the patterns and not the dimension's length.
#pragma once

#include <functional>

#include "layout/blocks.h"
#include "layout/runs.h"

namespace anyshard {

// The indices that `runs` gives to `owner`.
struct Share {
  const Runs* runs;
  int64_t owner;
};
using Shares = std::vector<Share>;

int64_t count_held(int64_t length, const Shares& shares);

// Visits the held indices in ascending order, some consecutive ones at a time. It keeps no list.
void for_each_stretch(int64_t length, const Shares& shares,
                      const std::function<void(int64_t begin, int64_t end)>& visit);

// From the first held index to the last. Empty, at 0, where none is held.
Block held_hull(int64_t length, const Shares& shares);

// Each stretch of consecutive held indices, in ascending order.
std::vector<Block> held_stretches(int64_t length, const Shares& shares);

// Positions in the sender's piece and in the receiver's.
struct Move {
  int64_t from = 0;
  int64_t to = 0;
};

// `length` consecutive indices at `start`, within loops whose first is the outermost.
struct Overlap {
  struct Loop {
    int64_t count = 0;
    Move stride;
  };
  Move start;
  int64_t length = 0;
  std::vector<Loop> loops;

  [[nodiscard]] int64_t size() const;
};

// The indices that both hold, in an order that depends on the arguments alone.
std::vector<Overlap> overlaps(int64_t length, const Shares& from, const Shares& to);

}  // namespace anyshard
