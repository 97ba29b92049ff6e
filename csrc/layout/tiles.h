// Covers the pairs of queries and keys that attend with rectangles that a fused kernel can take.
#pragma once

#include "layout/visibility.h"

namespace anyshard {

struct Tile {
  Span rows;            // positions among the queries
  Span columns;         // and among the keys
  bool causal = false;  // it is square, and its upper triangle is hidden
  // For any other ragged edge: where each row's keys begin, and end, within the tile.
  Sizes begins = {};
  Sizes ends = {};

  [[nodiscard]] int64_t cost() const { return rows.length() * columns.length() / (causal ? 2 : 1); }
};

// The longest side of a tile, and of a causal one. Both are 128 or more.
struct Sides {
  int64_t any;
  int64_t causal;
};

// `queries` and `keys` have the global positions.
std::vector<Tile> tiles_of(const Visibility& visibility, const Spans& queries, const Spans& keys,
                           Sides sides);

}  // namespace anyshard
