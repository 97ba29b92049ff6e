#include "comm/p2p/duplex.h"

#include <cstring>

// The counts and needs are sequentially consistent: either a side that is going to sleep sees the
// other's progress, or the other sees its need. The far side's counts are input, and are clamped so
// that no value leads outside a ring.
namespace anyshard::pairs {

using shm::word_at;

uint64_t Duplex::released_by_far_side() const {
  return word_at<uint64_t>(control(far_side_, kReleasedAt)).load();
}

int64_t Duplex::room() {
  const auto used = [&] { return std::min<uint64_t>(written_ - released_when_last_seen_, kRing); };
  // Reading the other side's count costs a cache miss, so do it only when the ring may be half
  // full.
  if (used() > kRing / 2) released_when_last_seen_ = released_by_far_side();
  return kRing - static_cast<int64_t>(used());
}

void Duplex::write(const std::byte* from, int64_t bytes) {
  const auto at = static_cast<int64_t>(written_ % kRing);
  const int64_t first = std::min(bytes, kRing - at);
  if (first > 0) std::memcpy(ring(side_) + at, from, first);
  if (first < bytes) std::memcpy(ring(side_), from + first, bytes - first);
  written_ += bytes;
}

void Duplex::publish() {
  word_at<uint64_t>(control(side_, kWrittenAt)).store(written_);
  wake_far_side_if(Need::AtProgress);
}

int64_t Duplex::available() {
  const uint64_t written = word_at<uint64_t>(control(far_side_, kWrittenAt)).load();
  return static_cast<int64_t>(std::min<uint64_t>(written - read_, kRing));
}

void Duplex::read(std::byte* to, int64_t bytes) {
  const auto at = static_cast<int64_t>(read_ % kRing);
  const int64_t first = std::min(bytes, kRing - at);
  read_ += bytes;
  if (to == nullptr) return;
  if (first > 0) std::memcpy(to, ring(far_side_) + at, first);
  if (first < bytes) std::memcpy(to + first, ring(far_side_), bytes - first);
}

void Duplex::release() {
  word_at<uint64_t>(control(side_, kReleasedAt)).store(read_);
  wake_far_side_if(Need::AtProgress);
}

Duplex::Need Duplex::need() const { return word_at<Need>(control(side_, kNeedAt)).load(); }

void Duplex::set_need(Need need) const {
  if (this->need() != need) word_at<Need>(control(side_, kNeedAt)).store(need);
}

void Duplex::wake_far_side_if(Need least) const {
  const auto word = word_at<Need>(control(far_side_, kNeedAt));
  Need need = word.load();
  if (need < least) return;
  // Clear the need, so that the other side is woken only once until it has looked again.
  if (need == Need::AtProgress) word.compare_exchange_strong(need, Need::WhenStuck);
  wake(far_side_);
}

void Duplex::wake(int side) const {
  ++word_at<uint32_t>(control(side, kWakesAt));
  shm::wake_all_on(control(side, kWakesAt));
}

uint32_t Duplex::wakes() const { return word_at<uint32_t>(control(side_, kWakesAt)).load(); }

void Duplex::nap(uint32_t wakes) const { shm::nap_on(control(side_, kWakesAt), wakes); }

void Duplex::end(End how) const {
  End open = End::Open;
  word_at<End>(control(side_, kEndAt)).compare_exchange_strong(open, how);
  wake(far_side_);
}

Duplex::End Duplex::far_end() const { return word_at<End>(control(far_side_, kEndAt)).load(); }

}  // namespace anyshard::pairs
