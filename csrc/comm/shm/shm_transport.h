// The transport for ranks on one host. A payload crosses the board a chunk a round, small enough
// to stay in the cache, and goes from there straight into the output. A contiguous one of middling
// size is instead read from the sender's own memory, where that is allowed and proves faster.
#pragma once

#include <memory>

#include "comm/shm/board.h"
#include "comm/shm/peer_memory.h"
#include "comm/shm/route_choice.h"

namespace anyshard::shm {

class ShmTransport final : public Transport {
 public:
  static int64_t bytes_needed(int64_t ranks);

  // `is_alive` also keeps `memory` mapped.
  ShmTransport(std::byte* memory, int64_t rank, int64_t ranks,
               std::function<bool(int64_t)> is_alive, Patience patience);

  [[nodiscard]] const char* name() const override { return "shm"; }
  [[nodiscard]] bool reads_directly() const { return reads_directly_; }
  void greet(std::span<const std::byte> header, const Send& send) override;
  [[nodiscard]] std::span<const std::byte> header_of(int64_t rank) const override;
  void deliver(const Send& send, const Receive& receive) override;
  void abandon() override { board_.abandon(); }

 private:
  [[nodiscard]] int64_t lane_bytes(const Send& send) const;
  [[nodiscard]] const std::byte* lane_from(int64_t peer, const Send& send, bool first) const;
  void introduce();
  [[nodiscard]] bool wants_direct(const Send& send);
  void learn_from_last_call();
  void move(const Send& send, const Receive& receive);
  void vote(bool yes);
  [[nodiscard]] bool all_voted_yes();
  void pack_chunk(std::byte* payload, const Send& send, int64_t begin) const;
  void copy_own(const Send& send, const Receive& receive, int64_t begin, int64_t most) const;
  void deliver_by_board(const Send& send, const Receive& receive, int64_t reduced);
  void reduce_chunk(const Send& send, const Receive& receive, int64_t begin);

  [[nodiscard]] bool read(int64_t peer, const Send& send, int64_t begin, std::byte* to,
                          int64_t bytes) const;
  // These give how far they came.
  [[nodiscard]] int64_t copy_directly(const Send& send, const Receive& receive);
  [[nodiscard]] int64_t reduce_directly(const Send& send, const Receive& receive);
  std::byte* scratch(const Send& send, int64_t rank);

  int64_t rank_;
  int64_t ranks_;
  Board board_;
  PeerMemory peers_;
  bool introduced_ = false;
  bool reads_directly_ = false;  // the same on all ranks

  // What the greeting said of this call.
  int64_t longest_ = 0;  // the most bytes between any two ranks
  bool all_offer_ = false;
  bool any_holds_back_ = false;
  bool direct_ = false;                // as the rank with the longest piece wishes
  std::vector<int64_t> header_bytes_;  // checked copies: a peer could still change its slot

  // Every rank posts its times for a call with the next greeting. The slowest rank's count.
  using Times = std::array<float, 2>;  // in the greeting, and in the delivery
  std::array<RouteChoice, 32> choices_;
  Times times_{};
  size_t own_choice_ = 0;  // in the last call of middling size: by this rank's longest piece,
  size_t choice_ = 0;      // and by the longest of all
  bool timed_ = false;
  bool timed_direct_ = false;

  std::vector<const std::byte*> sources_;
  std::vector<std::byte> scratch_;
};

}  // namespace anyshard::shm
