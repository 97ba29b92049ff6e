// What a collective needs of a transport.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <span>

#include "kernels/reduction.h"
#include "kernels/region.h"

namespace anyshard {

// One region for all ranks, one a rank (this rank's too), or none where there is nothing to send.
struct Send {
  enum To : uint8_t { kAll, kEach } to = kAll;
  std::span<const Region> pieces;
  bool reduced = false;
  bool overwritten = false;  // by the result, a chunk at a time

  [[nodiscard]] const Region& piece(int64_t rank) const {
    static const Region nothing;
    return pieces.empty() ? nothing : pieces[to == kAll ? 0 : rank];
  }

  // The most bytes that `self` sends to any other rank.
  [[nodiscard]] int64_t largest(int64_t self) const {
    int64_t bytes = 0;
    for (int64_t i = 0; i < std::ssize(pieces); ++i) {
      if (to == kAll || i != self) bytes = std::max(bytes, pieces[i].size());
    }
    return bytes;
  }
};

// Where each rank's bytes go. With a kernel there is one contiguous region: their reduction.
struct Receive {
  std::span<const Region> pieces;
  ReduceKernel kernel = nullptr;
  Op op = Op::Sum;

  [[nodiscard]] const Region& piece(int64_t rank) const {
    return pieces[kernel != nullptr ? 0 : rank];
  }
};

// How long to wait for peers. `check` is called every kCheckEvery, and throws to end the wait.
struct Patience {
  static constexpr std::chrono::milliseconds kCheckEvery{20};
  std::function<std::chrono::milliseconds()> timeout;
  std::function<void()> check;
};

// A call is a `greet`, then a `deliver` on all ranks or on none. Both throw PeerError.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  [[nodiscard]] virtual const char* name() const = 0;

  [[nodiscard]] virtual bool spans_hosts() const { return false; }

  // Whether the transport has an all-reduce of its own for any size. `deliver` then gets the whole
  // payload, even if `greet` was given one part for each rank.
  [[nodiscard]] virtual bool reduces_to_all() const { return false; }

  // Exchanges headers. The start of the payload travels with them, so a small call is one round.
  virtual void greet(std::span<const std::byte> header, const Send& send) = 0;

  // Another rank's header, until `deliver` or the next `greet`.
  [[nodiscard]] virtual std::span<const std::byte> header_of(int64_t rank) const = 0;

  virtual void deliver(const Send& send, const Receive& receive) = 0;

  // Throws if another rank is known to have abandoned the group. It never waits.
  virtual void check_peers() const {}

  // Whether `rank` is known to be gone. It never waits, and any thread may ask.
  [[nodiscard]] virtual bool has_lost(int64_t rank) const = 0;

  // This rank has left a call half done: wakes the others, so that they do not wait for it.
  virtual void abandon() = 0;
};

}  // namespace anyshard
