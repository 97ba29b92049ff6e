// The transport for ranks on one host. A payload crosses the board a chunk a round, small enough
// to stay in the cache, and goes from there straight into the output.
#pragma once

#include <memory>

#include "comm/shm/board.h"

namespace anyshard::shm {

class ShmTransport final : public Transport {
 public:
  static int64_t bytes_needed(int64_t ranks);

  // `is_alive` also keeps `memory` mapped.
  ShmTransport(std::byte* memory, int64_t rank, int64_t ranks,
               std::function<bool(int64_t)> is_alive, Patience patience);

  [[nodiscard]] const char* name() const override { return "shm"; }
  void greet(std::span<const std::byte> header, const Send& send) override;
  [[nodiscard]] std::span<const std::byte> header_of(int64_t rank) const override;
  void deliver(const Send& send, const Receive& receive) override;
  void abandon() override { board_.abandon(); }

 private:
  [[nodiscard]] int64_t lane_bytes(const Send& send) const;
  [[nodiscard]] const std::byte* lane_from(int64_t peer, const Send& send, bool first) const;
  void post(std::span<const std::byte> header, const Send& send, int64_t begin);
  void copy_chunk(const Send& send, const Receive& receive, int64_t begin);
  void reduce_chunk(const Send& send, const Receive& receive, int64_t begin);

  int64_t rank_;
  int64_t ranks_;
  Board board_;
  int64_t longest_ = 0;                // the most bytes between any two ranks in this call
  std::vector<int64_t> header_bytes_;  // checked copies: a peer could still change its slot
  std::vector<const std::byte*> sources_;
  std::vector<std::byte> own_chunk_;
};

}  // namespace anyshard::shm
