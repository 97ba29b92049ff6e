// The route that skips the board: each rank copies pieces from their senders' own memory.
#pragma once

#include <optional>

#include "comm/transport/shm/board.h"
#include "comm/transport/shm/chunks.h"
#include "comm/transport/shm/peer_memory.h"

namespace anyshard::shm {

class DirectReads {
 public:
  DirectReads(Board& board, Chunks& chunks, int64_t rank, int64_t ranks)
      : board_(board), chunks_(chunks), rank_(rank), ranks_(ranks), peers_(ranks) {}

  // Finds out whether every rank may read every other. All call it once, before their first call.
  void introduce();
  // The same on all ranks. It turns false for good once a read has failed.
  [[nodiscard]] bool allowed() const { return allowed_; }

  // Writes the addresses of this rank's pieces to its slot. False if one is not contiguous.
  [[nodiscard]] bool offer(std::byte* slot, const Send& send) const;

  // Returns nothing if all ranks have read all their bytes. If any read failed, the slots must take
  // over, and this returns how many bytes of this rank's reduction are already finished.
  [[nodiscard]] std::optional<int64_t> deliver(const Send& send, const Receive& receive);

 private:
  void vote(bool yes);
  [[nodiscard]] bool all_voted_yes();
  [[nodiscard]] bool read(int64_t peer, const Send& send, int64_t begin, std::byte* to,
                          int64_t bytes) const;
  // These return how many bytes they finished.
  [[nodiscard]] int64_t copy(const Send& send, const Receive& receive);
  [[nodiscard]] int64_t reduce(const Send& send, const Receive& receive);

  Board& board_;
  Chunks& chunks_;
  int64_t rank_;
  int64_t ranks_;
  PeerMemory peers_;
  bool allowed_ = false;
};

}  // namespace anyshard::shm
