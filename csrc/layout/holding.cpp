#include "layout/holding.h"

#include <algorithm>
#include <numeric>

#include "layout/limits.h"

namespace anyshard {
namespace {

// Walks the intersection of some shares, the longest period outermost.
class Intersection {
 public:
  explicit Intersection(const Shares& shares) {
    for (const Share& share : shares) {
      if (share.runs->runs_of(share.owner).empty()) empty_ = true;
      if (share.runs->pattern().size() > 1) shares_.push_back(share);
    }
    std::ranges::stable_sort(shares_, std::greater(), [](auto& s) { return s.runs->period(); });
    periods_.assign(shares_.size() + 1, 1);
    for (auto level = std::ssize(shares_) - 1; level >= 0; --level) {
      periods_[level] = std::lcm(periods_[level + 1], shares_[level].runs->period());
      // Count the runs of all owners and not only this rank's, so that every rank raises the same
      // error past the limit.
      check_runs(shares_[level].runs->runs_within(periods_[level]));
    }
  }

  // Calls stretch(begin, end) for the held parts of [begin, end), in ascending order. Where they
  // repeat it calls loop(begin, period, count, body), and `body()` walks one period.
  template <class Stretch, class Loop>
  void walk(int64_t begin, int64_t end, Stretch stretch, Loop loop, size_t level = 0) const {
    if (empty_ || begin >= end) return;
    if (level == shares_.size()) {
      stretch(begin, end);
      return;
    }
    const auto through = [&](int64_t from, int64_t to) {
      for_each_run(shares_[level], from, to,
                   [&](int64_t a, int64_t b) { walk(a, b, stretch, loop, level + 1); });
    };
    const int64_t own = shares_[level].runs->period();
    const int64_t period = periods_[level];
    const int64_t first = std::min(ceil_div(begin, own) * own, end);
    const int64_t count = (end - first) / period;
    if (count < 2) {
      through(begin, end);
      return;
    }
    through(begin, first);
    loop(first, period, count, [&] { through(first, first + period); });
    through(first + (count * period), end);
  }

  [[nodiscard]] int64_t count(int64_t begin, int64_t end) const {
    int64_t total = 0;
    walk(
        begin, end, [&](int64_t a, int64_t b) { total += b - a; },
        [&](int64_t, int64_t, int64_t times, auto body) {
          const int64_t before = total;
          body();
          total = before + ((total - before) * times);
        });
    return total;
  }

 private:
  template <class Visit>
  static void for_each_run(const Share& share, int64_t begin, int64_t end, Visit visit) {
    if (begin >= end) return;
    const Runs& runs = *share.runs;
    const Ints own = runs.runs_of(share.owner);
    for (int64_t base = begin - (begin % runs.period()); base < end; base += runs.period()) {
      auto run = std::ranges::partition_point(
          own, [&](int64_t i) { return base + runs.start_of(i + 1) <= begin; });
      for (; run != own.end() && base + runs.start_of(*run) < end; ++run) {
        visit(std::max(begin, base + runs.start_of(*run)),
              std::min(end, base + runs.start_of(*run + 1)));
      }
    }
  }

  Shares shares_;
  std::vector<int64_t> periods_;  // of the shares from each level on, together
  bool empty_ = false;
};

// Turns ascending global indices into positions in a piece.
struct Position {
  Intersection piece;
  int64_t index = 0;
  int64_t position = 0;

  int64_t at(int64_t next) {
    position += piece.count(index, next);
    index = next;
    return position;
  }
};

}  // namespace

int64_t count_held(int64_t length, const Shares& shares) {
  return Intersection(shares).count(0, length);
}

void for_each_stretch(int64_t length, const Shares& shares,
                      const std::function<void(int64_t begin, int64_t end)>& visit) {
  int64_t shift = 0;
  const auto stretch = [&](int64_t begin, int64_t end) { visit(begin + shift, end + shift); };
  const auto unrolled = [&](int64_t, int64_t period, int64_t count, auto body) {
    for (int64_t i = 0; i < count; ++i, shift += period) body();
    shift -= count * period;
  };
  Intersection(shares).walk(0, length, stretch, unrolled);
}

std::vector<Block> held_stretches(int64_t length, const Shares& shares) {
  for (const Share& share : shares) check_runs(share.runs->runs_within(length));
  std::vector<Block> stretches;
  for_each_stretch(length, shares, [&](int64_t begin, int64_t end) {
    if (!stretches.empty() && stretches.back().offset + stretches.back().length == begin) {
      stretches.back().length += end - begin;
    } else {
      stretches.push_back({begin, end - begin});
    }
  });
  return stretches;
}

Block held_hull(int64_t length, const Shares& shares) {
  const Intersection held(shares);
  int64_t first = length;
  int64_t last = 0;
  const auto stretch = [&](int64_t begin, int64_t end) {
    first = std::min(first, begin);
    last = end;
  };
  held.walk(0, length, stretch, [&](int64_t, int64_t period, int64_t count, auto body) {
    const int64_t before = last;
    body();
    if (last != before) last += (count - 1) * period;
  });
  return first < last ? Block{first, last - first} : Block{0, 0};
}

int64_t Overlap::size() const {
  int64_t total = length;
  for (const Loop& loop : loops) total *= loop.count;
  return total;
}

std::vector<Overlap> overlaps(int64_t length, const Shares& from, const Shares& to) {
  Shares both = from;
  both.insert(both.end(), to.begin(), to.end());
  Position sender{Intersection(from)};
  Position receiver{Intersection(to)};
  std::vector<Overlap> result;
  std::vector<Overlap::Loop> loops;
  const auto stretch = [&](int64_t begin, int64_t end) {
    check_runs(static_cast<double>(result.size()));
    result.push_back({{sender.at(begin), receiver.at(begin)}, end - begin, loops});
  };
  // Within a loop each share either repeats with it or holds everything, so the strides are fixed.
  const auto loop = [&](int64_t begin, int64_t period, int64_t count, auto body) {
    const int64_t end = begin + period;
    loops.push_back({count, {sender.piece.count(begin, end), receiver.piece.count(begin, end)}});
    body();
    loops.pop_back();
  };
  Intersection(both).walk(0, length, stretch, loop);
  return result;
}

}  // namespace anyshard
