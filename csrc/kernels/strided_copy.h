#pragma once

#include <cstddef>

#include "layout/holding.h"

namespace anyshard {

// A copy as nested loops, the first outermost. Offsets and strides count elements.
struct StridedCopy {
  Move start;
  std::vector<Overlap::Loop> loops;
};

namespace cpu {
void strided_copy(std::byte* to, const std::byte* from, const StridedCopy& copy, int64_t item_size);
}

}  // namespace anyshard
