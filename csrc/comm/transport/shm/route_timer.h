// Times the calls that are large enough to have a choice of route, and keeps a RouteChoice for each
// kind and size. Every rank posts its times for a call with the next greeting, and the slowest
// rank's count.
#pragma once

#include <bit>
#include <utility>

#include "comm/transport/shm/route_choice.h"
#include "comm/transport/shm/slot.h"
#include "kernels/cpu/copy_cpu.h"

namespace anyshard::shm {

// Below this size a system call costs more than a copy, and streaming more than it saves.
constexpr int64_t kLeastTimed = int64_t{64} << 10;
// Above this the board wins, because it writes the result past the cache.
constexpr int64_t kMostDirect = cpu::kStreamFrom - 1;

class RouteTimer {
 public:
  explicit RouteTimer(int64_t ranks) : ranks_(ranks) {}

  // The route that this rank wishes. The longest piece of any rank decides, but a rank knows only
  // its own when it posts its header. If that is as long as last time, the longest probably is too.
  [[nodiscard]] Route preferred(const Send& send, int64_t own_longest) {
    const size_t own = choice_for(send, own_longest);
    return choices_[std::exchange(own_choice_, own) == own ? choice_ : own].route();
  }

  void start_call(std::byte* slot) {
    if (timed_) store(slot + times_at(ranks_), times_);
    times_ = {};
  }

  // Records the slowest rank's time for the last call. Call it once every rank's header has been
  // posted.
  void learn_from_last_call(const Board& board) {
    if (!std::exchange(timed_, false)) return;
    Times slowest{};
    for (int64_t peer = 0; peer < ranks_; ++peer) {
      const auto times = load<Times>(board.slot(peer) + times_at(ranks_));
      slowest = {std::max(slowest[0], times[0]), std::max(slowest[1], times[1])};
    }
    choices_[choice_].record(timed_route_, slowest[0] + slowest[1]);
  }

  template <class Work>
  void time_packing(Work work) {
    times_[0] = seconds_of(work);
  }

  template <class Work>
  void time_delivery(const Send& send, int64_t longest, Route route, Work work) {
    times_[1] = seconds_of(work);
    for (float& time : times_) time /= static_cast<float>(longest);
    choice_ = choice_for(send, longest);
    timed_ = true;
    timed_route_ = route;
  }

 private:
  using Times = std::array<float, 2>;  // in the greeting, and in the delivery

  // One for each kind of call and power of two. The last is for all sizes above kMostDirect.
  static constexpr size_t kSizes = 9;
  static size_t choice_for(const Send& send, int64_t bytes) {
    static_assert(kMostDirect + 1 == kLeastTimed << (kSizes - 2));
    const auto size =
        std::min<size_t>(std::bit_width(static_cast<uint64_t>(bytes / kLeastTimed)), kSizes - 1);
    return (size * 8) + (send.overwritten ? 4 : 0) + (send.to == Send::kAll ? 0 : 2) +
           (send.reduced ? 1 : 0);
  }

  template <class Work>
  static float seconds_of(Work work) {
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<float>(std::chrono::steady_clock::now() - start).count();
  }

  int64_t ranks_;
  std::array<RouteChoice, 8 * kSizes> choices_;
  Times times_{};
  size_t own_choice_ = 0;  // in the last call that was timed: by this rank's longest piece,
  size_t choice_ = 0;      // and by the longest of all
  bool timed_ = false;
  Route timed_route_ = Route::Cached;
};

}  // namespace anyshard::shm
