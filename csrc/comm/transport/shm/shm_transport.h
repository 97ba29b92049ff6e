// The transport for ranks on one host. A payload crosses the board a chunk a round, small enough
// to stay in the cache, and goes from there straight into the output. A contiguous one of middling
// size is instead read from the sender's own memory, where that is allowed and proves faster.
#pragma once

#include "comm/transport/shm/board.h"
#include "comm/transport/shm/chunks.h"
#include "comm/transport/shm/direct_reads.h"
#include "comm/transport/shm/route_timer.h"

namespace anyshard::shm {

class ShmTransport final : public Transport {
 public:
  static int64_t bytes_needed(int64_t ranks);

  // `is_alive` also keeps `memory` mapped. `names` is as for a Board.
  ShmTransport(std::byte* memory, int64_t rank, int64_t ranks,
               std::function<bool(int64_t)> is_alive, Patience patience, Sizes names = {});

  [[nodiscard]] const char* name() const override { return "shm"; }
  [[nodiscard]] bool reads_directly() const { return direct_reads_.allowed(); }
  void greet(std::span<const std::byte> header, const Send& send) override;
  [[nodiscard]] std::span<const std::byte> header_of(int64_t rank) const override;
  void deliver(const Send& send, const Receive& receive) override;
  void check_peers() const override { board_.throw_if_failed(); }
  [[nodiscard]] bool has_lost(int64_t rank) const override { return !board_.is_alive(rank); }
  void abandon() override { board_.abandon(); }
  void blame_another_host() { board_.blame_another_host(); }

 private:
  void prefetch_payload(int64_t peer, const Send& send, int64_t bytes) const;
  void deliver_by_board(const Send& send, const Receive& receive, int64_t reduced);

  int64_t rank_;
  int64_t ranks_;
  Board board_;
  Chunks chunks_;
  DirectReads direct_reads_;
  RouteTimer timer_;
  bool introduced_ = false;

  // What the ranks' offers said about this call.
  int64_t longest_ = 0;  // the most bytes between any two ranks
  bool all_offer_ = false;
  bool any_holds_back_ = false;
  // As the rank with the longest piece wishes. Where Direct is not possible, it means Cached.
  Route route_ = Route::Cached;
  std::vector<int64_t> header_bytes_;  // checked copies: a peer could still change its slot
};

}  // namespace anyshard::shm
