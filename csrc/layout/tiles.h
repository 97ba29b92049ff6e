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

// `queries` and `keys` have the global positions. No tile is higher or wider than `most`.
std::vector<Tile> tiles_of(const Visibility& visibility, const Spans& queries, const Spans& keys,
                           int64_t most);

}  // namespace anyshard
