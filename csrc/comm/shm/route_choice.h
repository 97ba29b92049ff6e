// Whether a piece is read from its sender's memory or crosses the board. Either can be twice as
// fast as the other, by the processor, the cores that the ranks are on, and whose cache holds the
// piece. So both are timed now and then, for each kind and size of call.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace anyshard::shm {

class RouteChoice {
 public:
  static constexpr int64_t kTrial = 3;     // calls by each route
  static constexpr int64_t kPeriod = 128;  // calls from one trial to the next

  [[nodiscard]] bool direct() const {
    const int64_t phase = calls_ % kPeriod;
    if (phase < 2 * kTrial) return phase < kTrial;
    return std::ranges::min(costs_[1]) < std::ranges::min(costs_[0]);
  }

  // The least of the last few costs counts, since a call can only be held up.
  void record(bool direct, float cost) {
    auto& recent = costs_[direct ? 1 : 0];
    std::shift_right(recent.begin(), recent.end(), 1);
    recent[0] = cost;
    ++calls_;
  }

 private:
  int64_t calls_ = 0;
  std::array<std::array<float, kTrial>, 2> costs_{};
};

}  // namespace anyshard::shm
