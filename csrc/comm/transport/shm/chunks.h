// The local copies and reductions for one chunk, which is as much of a piece as fits a slot,
// starting at byte `begin`. They are the same whether other ranks' chunks come through the slots or
// are read from their memory.
#pragma once

#include <vector>

#include "comm/transport/transport.h"

namespace anyshard::shm {

inline int64_t chunk_of(const Region& region, int64_t begin, int64_t lane) {
  return std::clamp<int64_t>(region.size() - begin, 0, lane);
}

class Chunks {
 public:
  Chunks(int64_t rank, int64_t ranks) : rank_(rank), ranks_(ranks), sources_(ranks) {}

  // Writes what goes to the other ranks into the lanes of `payload`.
  void pack(std::byte* payload, const Send& send, int64_t begin, bool past_the_cache) const;
  // Copies up to `most` bytes of what this rank sends itself.
  void copy_own(const Send& send, const Receive& receive, int64_t begin, int64_t most) const;

  // A reduction takes each other rank's chunk from where `set_source` last said.
  void set_source(int64_t peer, const std::byte* chunk) { sources_[peer] = chunk; }
  void reduce(const Send& send, const Receive& receive, int64_t begin);

  // Room for one chunk of each rank.
  std::byte* scratch(const Send& send, int64_t rank);

 private:
  int64_t rank_;
  int64_t ranks_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte> scratch_;
};

}  // namespace anyshard::shm
