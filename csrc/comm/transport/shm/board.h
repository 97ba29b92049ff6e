// The shared-memory protocol: rounds in which every rank posts one slot and reads all the others.
//
// There are two sets of slots, used in turn. That is all the flow control there is: a slot of round
// n is rewritten in round n + 2, by a rank that has seen everyone's post of round n + 1, and nobody
// posts that before it has finished reading round n.
//
// The slots go round the ranks, so each writes one that it has read, and whose lines are in its own
// cache. Between two cores that share no cache, that is twice as fast as keeping a slot.
#pragma once

#include "comm/transport/transport.h"
#include "layout/shape.h"

namespace anyshard::shm {

class Board {
 public:
  // A slot starts with the word that says which round it holds. The rest is the caller's.
  static constexpr int64_t kReserved = 4;

  static int64_t bytes_needed(int64_t ranks, int64_t slot_bytes);

  // `memory` starts as zeros, and `slot_bytes` is a multiple of 128. Where the ranks are only some
  // of a group's, `names` has their numbers in it, for errors.
  Board(std::byte* memory, int64_t rank, int64_t ranks, int64_t slot_bytes,
        std::function<bool(int64_t)> is_alive, Patience patience, Sizes names = {});

  // Starts a round and gives the slot to fill. Every peer has been awaited in the last round.
  std::byte* open();
  void post();
  // Prefetches the start of the next round's slot for writing. Call it once every peer has been
  // awaited.
  void prepare_next(int64_t bytes) const;
  void await(int64_t rank);
  [[nodiscard]] const std::byte* slot(int64_t rank) const { return slot_of(rank); }

  [[nodiscard]] bool is_alive(int64_t rank) const { return is_alive_(rank); }
  void abandon();
  void blame_another_host() { report(Fault::Elsewhere, rank_); }
  void throw_if_failed() const;

 private:
  enum class Fault : uint8_t { None, Gone, Late, Left, Elsewhere };

  [[nodiscard]] std::byte* area_of(int64_t rank) const;
  [[nodiscard]] std::byte* slot_of(int64_t rank) const;
  [[nodiscard]] bool has_posted(int64_t rank) const;
  void sleep_until_posted(int64_t rank);
  void report(Fault fault, int64_t culprit);

  std::byte* memory_;
  int64_t rank_;
  int64_t ranks_;
  int64_t slot_bytes_;
  uint32_t round_ = 0;
  int64_t turned_ = 0;  // how many ranks further on each rank's slot is
  std::function<bool(int64_t)> is_alive_;
  Patience patience_;
  Sizes names_;
};

}  // namespace anyshard::shm
