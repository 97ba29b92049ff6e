// How a large piece gets from one rank to another. Any route can be twice as fast as the others, by
// the processor, the cores that the ranks are on, and whose cache holds the piece. So all are timed
// now and then, for each kind and size of call.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace anyshard::shm {

enum class Route : uint8_t {
  Direct,    // read from the sender's own memory
  Cached,    // across the board
  Streamed,  // the same, written past the sender's cache, which pays where the cores share none
};

class RouteChoice {
 public:
  static constexpr int64_t kRoutes = 3;
  static constexpr int64_t kTrial = 3;     // calls by each route
  static constexpr int64_t kPeriod = 192;  // calls from one trial to the next

  [[nodiscard]] Route route() const {
    const int64_t phase = calls_ % kPeriod;
    if (phase < kRoutes * kTrial) return static_cast<Route>(phase / kTrial);
    const auto best = std::ranges::min_element(costs_, {}, std::ranges::min);
    return static_cast<Route>(best - costs_.begin());
  }

  // A route's cost is the least of its last few times, since noise only ever makes a call slower.
  void record(Route route, float cost) {
    auto& recent = costs_[static_cast<size_t>(route)];
    const float before = std::ranges::min(recent);
    std::shift_right(recent.begin(), recent.end(), 1);
    recent[0] = cost;
    // A large change means that the ranks have moved to other cores, so the other routes must be
    // timed again.
    const float change = std::ranges::min(recent) / before;
    const bool moved = calls_ % kPeriod >= 2 * kRoutes * kTrial && (change > 1.6F || change < 0.6F);
    calls_ = moved ? 0 : calls_ + 1;
  }

 private:
  int64_t calls_ = 0;
  std::array<std::array<float, kTrial>, kRoutes> costs_{};
};

}  // namespace anyshard::shm
