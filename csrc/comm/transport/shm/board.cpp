#include "comm/transport/shm/board.h"

#include <sched.h>

#include "comm/faults.h"
#include "comm/transport/shm/waiting.h"

// Memory is one line for the group's first fault, then for each rank a line that counts who sleeps
// on it, and two slots.
namespace anyshard::shm {

int64_t Board::bytes_needed(int64_t ranks, int64_t slot_bytes) {
  return kLine + (ranks * (kLine + (2 * slot_bytes)));
}

Board::Board(std::byte* memory, int64_t rank, int64_t ranks, int64_t slot_bytes,
             std::function<bool(int64_t)> is_alive, Patience patience, Sizes names)
    : memory_(memory),
      rank_(rank),
      ranks_(ranks),
      slot_bytes_(slot_bytes),
      is_alive_(std::move(is_alive)),
      patience_(std::move(patience)),
      names_(std::move(names)) {}

std::byte* Board::area_of(int64_t rank) const { return memory_ + bytes_needed(rank, slot_bytes_); }

std::byte* Board::slot_of(int64_t rank) const {
  const int64_t place = rank + turned_ < ranks_ ? rank + turned_ : rank + turned_ - ranks_;
  return area_of(place) + kLine + ((round_ % 2) * slot_bytes_);
}

bool Board::has_posted(int64_t rank) const {
  return word_at<uint32_t>(slot_of(rank)).load(std::memory_order_acquire) == round_;
}

std::byte* Board::open() {
  throw_if_failed();
  if (++round_ % 2 == 0) turned_ = (turned_ + 1) % ranks_;
  return slot_of(rank_);
}

void Board::post() {
  // Sequentially consistent on both sides: either the sleeper sees this post, or this sees it.
  word_at<uint32_t>(slot_of(rank_)).store(round_);
  if (word_at<uint32_t>(area_of(rank_)).load() != 0) {
    wake_all_on(slot_of(rank_));
  }
}

void Board::prepare_next(int64_t bytes) const {
  const int64_t place = (rank_ + turned_ + (round_ % 2)) % ranks_;
  const std::byte* slot = area_of(place) + kLine + ((1 - (round_ % 2)) * slot_bytes_);
  // Skip the first cache line, which a peer may be spinning on already.
  for (int64_t at = kLine; at < bytes; at += 64) prefetch_to_write(slot + at);
}

void Board::await(int64_t rank) {
  for (int spin = 0; spin < kSpins; ++spin) {
    if (has_posted(rank)) return;
    relax();
  }
  for (const auto until = Clock::now() + kYieldFor; Clock::now() < until;) {
    if (has_posted(rank)) return;
    sched_yield();
  }
  sleep_until_posted(rank);
}

void Board::sleep_until_posted(int64_t rank) {
  const auto start = Clock::now();
  while (true) {
    const auto sleepers = word_at<uint32_t>(area_of(rank));
    ++sleepers;
    if (const uint32_t seen = word_at<uint32_t>(slot_of(rank)).load(); seen != round_) {
      nap_on(slot_of(rank), seen);
    }
    --sleepers;
    if (has_posted(rank)) return;
    patience_.check();
    // No rank finishes a round before all have posted. So a rank that is gone by now has died or
    // left too early.
    for (int64_t peer = 0; peer < ranks_; ++peer) {
      if (peer != rank_ && !is_alive_(peer) && !has_posted(rank)) report(Fault::Gone, peer);
    }
    const auto waited = std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - start);
    if (waited >= patience_.timeout()) report(Fault::Late, rank);
    throw_if_failed();
  }
}

void Board::abandon() { report(Fault::Left, rank_); }

// Only the first fault is kept, so that all ranks name its rank and not each other.
void Board::report(Fault fault, int64_t culprit) {
  if (!names_.empty()) culprit = names_[culprit];
  uint64_t none = 0;
  const uint64_t word = (static_cast<uint64_t>(fault) << 32) | static_cast<uint64_t>(culprit);
  word_at<uint64_t>(memory_).compare_exchange_strong(none, word);
}

void Board::throw_if_failed() const {
  const uint64_t word = word_at<uint64_t>(memory_).load();
  if (word == 0) return;
  const auto culprit = static_cast<int64_t>(word & UINT32_MAX);
  switch (static_cast<Fault>(word >> 32)) {
    case Fault::Gone:
      throw rank_is_gone(culprit);
    case Fault::Late:
      throw missed_the_timeout(text("rank ", culprit), patience_.timeout());
    case Fault::Elsewhere:
      throw PeerError(
          text("a rank on another host is gone, or missed the group's timeout. See the ",
               "error of rank ", culprit, ", which talks to that host."));
    default:
      throw rank_has_failed(culprit);
  }
}

}  // namespace anyshard::shm
