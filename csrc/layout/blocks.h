// Where a piece lies inside a contiguous tensor.
#pragma once

#include <cstdint>
#include <vector>

namespace anyshard {

struct Block {
  int64_t offset = 0;
  int64_t length = 0;
};

// `first`, then each of `more`; and all of that `count` times, `interval` bytes further on each
// time. Read in this order they are the piece's bytes. The usual piece needs no `more`, and so no
// allocation.
struct Blocks {
  Block first;
  int64_t count = 1;
  int64_t interval = 0;
  std::vector<Block> more;

  static Blocks range(int64_t offset, int64_t length) { return {{offset, length}, 1, 0, {}}; }

  // The bytes in one interval.
  [[nodiscard]] int64_t step() const {
    int64_t bytes = first.length;
    for (const Block& block : more) bytes += block.length;
    return bytes;
  }
  [[nodiscard]] int64_t size() const { return count * step(); }
  [[nodiscard]] bool contiguous() const {
    return more.empty() && (count <= 1 || first.length == 0 || first.length == interval);
  }
};

}  // namespace anyshard
