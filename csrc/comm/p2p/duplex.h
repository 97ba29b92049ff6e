// One side of two rings of bytes, one for each direction. No call waits, except `nap`.
#pragma once

#include "comm/transport/shm/waiting.h"

namespace anyshard::pairs {

class Duplex {
 public:
  static constexpr int64_t kRing = int64_t{256} << 10;
  static constexpr int64_t kControl = 4096;
  static constexpr int64_t kBytes = kControl + (2 * kRing);

  // When a side wants to be woken. A system call costs more than a small message, so a side that is
  // about to poll anyway asks for no wake.
  enum class Need : uint32_t {  // NOLINT(performance-enum-size): a word of shared memory
    Nothing,                    // it has no work, or a caller is doing it
    WhenStuck,   // it has work that nobody is doing: wake it if you cannot go on without it
    AtProgress,  // it sleeps until there is something to read, or room to write
  };
  enum class End : uint32_t { Open, Left, Failed };  // NOLINT(performance-enum-size)

  // `memory` starts as zeros. The sides are 0 and 1, and one that is its own `far_side` reads what
  // it writes.
  Duplex(std::byte* memory, int side, int far_side)
      : memory_(memory), side_(side), far_side_(far_side) {}

  // The far side sees what was written after `publish`, and gets the room back after `release`.
  // One thread may use the first three while another uses the next three.
  [[nodiscard]] int64_t room();
  void write(const std::byte* from, int64_t bytes);
  void publish();
  [[nodiscard]] int64_t available();
  void read(std::byte* to, int64_t bytes);  // drops them if `to` is null
  void release();

  // Counts of all bytes so far.
  [[nodiscard]] uint64_t written() const { return written_; }
  [[nodiscard]] uint64_t released_by_far_side() const;

  void set_need(Need need) const;
  [[nodiscard]] Need need() const;
  void wake_far_side_if(Need least) const;
  void wake_own_side() const { wake(side_); }
  // To sleep without missing a wake: read `wakes`, set the need, look for work once more, and then
  // `nap`.
  [[nodiscard]] uint32_t wakes() const;
  void nap(uint32_t wakes) const;

  // Records how the channel ended. Later calls change nothing.
  void end(End how) const;
  [[nodiscard]] End far_end() const;

 private:
  // Each side has three lines: the bytes it wrote, the bytes it released, and the words below.
  static constexpr int64_t kWrittenAt = 0;
  static constexpr int64_t kReleasedAt = shm::kLine;
  static constexpr int64_t kWakesAt = 2 * shm::kLine;
  static constexpr int64_t kNeedAt = kWakesAt + 4;
  static constexpr int64_t kEndAt = kWakesAt + 8;

  [[nodiscard]] std::byte* control(int side, int64_t at) const {
    return memory_ + (side * 3 * shm::kLine) + at;
  }
  [[nodiscard]] std::byte* ring(int side) const { return memory_ + kControl + (side * kRing); }
  void wake(int side) const;

  std::byte* memory_;
  int side_;
  int far_side_;
  uint64_t written_ = 0;
  uint64_t read_ = 0;
  uint64_t released_when_last_seen_ = 0;
};

}  // namespace anyshard::pairs
