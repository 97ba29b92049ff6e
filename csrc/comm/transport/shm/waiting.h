// How ranks wait for each other on words of shared memory.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>

#include "comm/transport/transport.h"

namespace anyshard::shm {

using Clock = std::chrono::steady_clock;

// Words that different ranks write are this far apart. That is two cache lines, since CPUs fetch
// those in pairs.
constexpr int64_t kLine = 128;

// A peer on another core answers within the spins. Yielding lets one on this core run, and costs
// little where there is none; after that, the wait is long enough to be worth a sleep.
constexpr int kSpins = 64;
constexpr std::chrono::microseconds kYieldFor{500};

template <class T>
std::atomic_ref<T> word_at(std::byte* address) {
  return std::atomic_ref<T>(*reinterpret_cast<T*>(address));
}

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

inline void prefetch_to_write(const std::byte* address) {
#if defined(__x86_64__)
  asm volatile("prefetchw %0"
               :
               : "m"(*address));  // the builtin needs a flag that the baseline lacks
#else
  __builtin_prefetch(address, 1);
#endif
}

// Returns once the 32 bits at `address` are not `seen`, or after Patience::kCheckEvery.
inline void nap_on(std::byte* address, uint32_t seen) {
  const timespec nap{0, std::chrono::nanoseconds(Patience::kCheckEvery).count()};
  syscall(SYS_futex, address, FUTEX_WAIT, seen, &nap, nullptr, 0);
}

inline void wake_all_on(std::byte* address) {
  syscall(SYS_futex, address, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace anyshard::shm
