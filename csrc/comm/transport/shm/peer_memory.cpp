#include "comm/transport/shm/peer_memory.h"

#include <sys/uio.h>
#include <unistd.h>

#include <cstdlib>
#include <random>
#include <string_view>

namespace anyshard::shm {

PeerMemory::PeerMemory(int64_t ranks)
    : pids_(ranks), token_([] {
        std::random_device random;
        return std::uniform_int_distribution<uint64_t>()(random);
      }()) {}

PeerMemory::Card PeerMemory::card() const {
  return {getpid(), reinterpret_cast<uintptr_t>(&token_), token_};
}

bool PeerMemory::meet(int64_t rank, const Card& card) {
  const char* wish = std::getenv("ANYSHARD_SINGLE_COPY");  // NOLINT(concurrency-mt-unsafe)
  if (wish != nullptr && std::string_view(wish) == "0") return false;
  pids_[rank] = static_cast<int>(card.pid);
  uint64_t found = 0;
  return read(rank, card.address, &found, sizeof(found)) && found == card.token;
}

bool PeerMemory::read(int64_t rank, uint64_t address, void* to, int64_t bytes) const {
  const iovec here{to, static_cast<size_t>(bytes)};
  const iovec there{reinterpret_cast<void*>(address), here.iov_len};  // NOLINT(*-int-to-ptr)
  return bytes == 0 || process_vm_readv(pids_[rank], &here, 1, &there, 1, 0) == bytes;
}

}  // namespace anyshard::shm
