#include <cstring>

#include "kernels/strided_copy.h"

namespace anyshard::cpu {
namespace {

template <class Bytes>
void run_loops(std::byte* to, const std::byte* from, std::span<const Overlap::Loop> loops,
               int64_t item_size, Bytes bytes) {
  const int64_t count = loops[0].count;
  const Move step{loops[0].stride.from * item_size, loops[0].stride.to * item_size};
  for (int64_t i = 0; i < count; ++i) {
    if (loops.size() == 1) {
      std::memcpy(to + (i * step.to), from + (i * step.from), bytes);
    } else {
      run_loops(to + (i * step.to), from + (i * step.from), loops.subspan(1), item_size, bytes);
    }
  }
}

}  // namespace

void strided_copy(std::byte* to, const std::byte* from, const StridedCopy& copy,
                  int64_t item_size) {
  to += copy.start.to * item_size;
  from += copy.start.from * item_size;
  // The inner loops that are contiguous on both sides become one block.
  std::span loops(copy.loops);
  int64_t block = 1;
  while (!loops.empty() && loops.back().stride.from == block && loops.back().stride.to == block) {
    block *= loops.back().count;
    loops = loops.first(loops.size() - 1);
  }
  const int64_t bytes = block * item_size;
  if (loops.empty()) {
    std::memcpy(to, from, bytes);
  } else if (bytes == 4) {
    run_loops(to, from, loops, item_size, std::integral_constant<size_t, 4>{});
  } else {
    run_loops(to, from, loops, item_size, bytes);
  }
}

}  // namespace anyshard::cpu
