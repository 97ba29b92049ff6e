// Reads other ranks' memory through the kernel, which saves the copy into the board.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace anyshard::shm {

class PeerMemory {
 public:
  // Identifies a rank's process: its pid, and a random number at a known address, which proves that
  // the pid means the same process here.
  struct Card {
    int64_t pid;
    uint64_t address;
    uint64_t token;
  };

  explicit PeerMemory(int64_t ranks);

  [[nodiscard]] Card card() const;

  // False where the kernel forbids it, as Yama and seccomp may, or the process is not that rank.
  [[nodiscard]] bool meet(int64_t rank, const Card& card);

  // The kernel checks the address. Some memory cannot be read this way, such as a driver's.
  [[nodiscard]] bool read(int64_t rank, uint64_t address, void* to, int64_t bytes) const;

 private:
  std::vector<int> pids_;
  uint64_t token_;
};

}  // namespace anyshard::shm
