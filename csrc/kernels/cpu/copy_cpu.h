// Copies between a piece's blocks and consecutive bytes. `begin` counts the piece's own bytes, so
// that a transport can move it a chunk at a time.
#pragma once

#include <cstddef>

#include "layout/blocks.h"

namespace anyshard::cpu {

// A result this large will have left the cache before it is read, so it is written past the cache.
constexpr int64_t kStreamFrom = int64_t{8} << 20;

void pack(std::byte* to, const std::byte* base, const Blocks& blocks, int64_t begin, int64_t bytes,
          bool past_the_cache = false);
void unpack(std::byte* base, const Blocks& blocks, int64_t begin, const std::byte* from,
            int64_t bytes);
void copy(std::byte* to_base, const Blocks& to, const std::byte* from_base, const Blocks& from,
          int64_t begin, int64_t bytes);

}  // namespace anyshard::cpu
