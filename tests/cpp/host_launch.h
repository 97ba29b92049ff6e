// What kernels/cuda/launch.h takes from CUDA, made of host threads. A block's threads are real
// ones that meet only at its barriers and shuffles, so ThreadSanitizer sees any that is missing.
#pragma once

#include <atomic>
#include <barrier>
#include <cstring>
#include <deque>
#include <future>
#include <thread>

#include "kernels/cuda/launch.h"

#define ANYSHARD_DEVICE inline
#define ANYSHARD_ASSERT(condition) TORCH_CHECK(condition)
#define ANYSHARD_UNROLL

namespace anyshard::cuda {

struct Warp {
  std::barrier<> meeting{kLanes};
  // Used in turn, so that a lane may post its next value while another still reads the last.
  std::array<std::array<uint64_t, kLanes>, 2> values{};
};

class ThreadBlock {
 public:
  ThreadBlock(int thread, std::barrier<>& all, Warp& warp)
      : thread_(thread), all_(all), warp_(warp) {}

  [[nodiscard]] int thread() const { return thread_; }
  void barrier() const { all_.arrive_and_wait(); }

  template <class T>
  [[nodiscard]] T shuffle(T value, int bits) const {
    auto& values = warp_.values[shuffles_++ % 2];
    std::memcpy(&values[thread_ % kLanes], &value, sizeof(T));
    warp_.meeting.arrive_and_wait();
    std::memcpy(&value, &values[(thread_ % kLanes) ^ bits], sizeof(T));
    return value;
  }

 private:
  int thread_;
  std::barrier<>& all_;
  Warp& warp_;
  mutable int shuffles_ = 0;
};

template <class T>
void add_atomically(T* to, T value) {
  std::atomic_ref(*to).fetch_add(value, std::memory_order_relaxed);
}

template <class T>
void store_whole(T* to, const Pack<T>& pack) {
  *reinterpret_cast<Pack<T>*>(to) = pack;
}

// Neighbouring items go to different threads, and each thread runs backwards.
template <class Body>
void for_each_item(const at::TensorBase& /*on*/, int64_t count, const Body& body) {
  constexpr int64_t kWorkers = 3;
  std::vector<std::future<void>> workers;
  for (int64_t last = count - 1; last >= std::max<int64_t>(count - kWorkers, 0); --last) {
    workers.push_back(std::async(std::launch::async, [&body, last] {
      for (int64_t i = last; i >= 0; i -= kWorkers) body(i);
    }));
  }
  for (auto& worker : workers) worker.get();
}

// Each block has shared memory of its own, which starts as NaN. Nothing separates two blocks.
template <class Body>
void for_each_block(const at::TensorBase& /*on*/, int64_t count, const Body& body) {
  std::vector<typename Body::Shared> shared(count);
  std::ranges::fill(std::as_writable_bytes(std::span(shared)), std::byte{0xFF});
  std::barrier<> all(kThreads);
  std::deque<Warp> warps(kWarps);
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      const ThreadBlock block(thread, all, warps[thread / kLanes]);
      for (int64_t i = 0; i < count; ++i) body(i, block, shared[i]);
    });
  }
}

}  // namespace anyshard::cuda
