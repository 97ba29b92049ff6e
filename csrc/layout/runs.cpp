#include "layout/runs.h"

#include <algorithm>
#include <numeric>

#include "layout/limits.h"

namespace anyshard {
namespace {

// How many times the shortest pattern repeats in these merged runs. They are read as a circle, so
// the last run joins the first if they have the same owner: 010010 is then (00, 1) twice.
int64_t times_repeated(std::vector<Run> ring) {
  if (ring.front().owner == ring.back().owner) {
    ring.front().length += ring.back().length;
    ring.pop_back();
  }
  const int64_t count = std::ssize(ring);
  for (int64_t step = 2; step <= count / 2; ++step) {
    if (count % step == 0 && std::equal(ring.begin() + step, ring.end(), ring.begin())) {
      return count / step;
    }
  }
  return 1;
}

}  // namespace

void append(std::vector<Run>& runs, Run run) {
  if (run.length == 0) return;
  if (!runs.empty() && runs.back().owner == run.owner) {
    runs.back().length = add(runs.back().length, run.length);
  } else {
    check_runs(static_cast<double>(runs.size()) + 1);
    runs.push_back(run);
  }
}

Runs::Runs(const std::vector<Run>& pattern, int64_t repeat, int64_t ranks) : starts_{0} {
  if (ranks < 1 || repeat < 0) throw std::invalid_argument("runs need a rank and a repeat");
  std::vector<Run> merged;
  int64_t period = 0;
  for (const Run& run : pattern) {
    if (run.length < 0 || run.owner < 0 || run.owner >= ranks) {
      throw std::invalid_argument(text("no run has length ", run.length, " and owner ", run.owner));
    }
    period = add(period, run.length);
    if (repeat > 0) append(merged, run);
  }
  const int64_t length = multiply(period, repeat);
  if (merged.size() == 1) {
    pattern_ = {{merged[0].owner, length}};
  } else if (!merged.empty()) {
    const int64_t times = times_repeated(merged);
    repeat_ = repeat * times;
    int64_t rest = period / times;
    for (const Run& run : merged) {
      append(pattern_, {run.owner, std::min(run.length, rest)});
      rest -= std::min(run.length, rest);
    }
  }
  by_owner_.resize(ranks);
  for (const Run& run : pattern_) {
    by_owner_[run.owner].push_back(std::ssize(starts_) - 1);
    starts_.push_back(starts_.back() + run.length);
  }
}

Runs Runs::deal(Ints sizes, int64_t repeat, int64_t ranks) {
  std::vector<Run> pattern;
  for (int64_t i = 0; i < std::ssize(sizes); ++i) pattern.push_back({i % ranks, sizes[i]});
  return {pattern, repeat, ranks};
}

std::optional<int64_t> Runs::sole_owner() const {
  return pattern_.size() == 1 ? std::optional(pattern_[0].owner) : std::nullopt;
}

double Runs::runs_within(int64_t span) const {
  if (pattern_.size() < 2) return 1;
  return static_cast<double>(pattern_.size()) * static_cast<double>(ceil_div(span, period()));
}

Sizes Runs::sizes() const {
  Sizes sizes;
  for (const Run& run : pattern_) {
    check_runs(static_cast<double>(sizes.size()));
    while (std::ssize(sizes) % ranks() != run.owner) sizes.push_back(0);
    sizes.push_back(run.length);
  }
  sizes.resize(std::max<int64_t>(ceil_div(std::ssize(sizes), ranks()), 1) * ranks());
  return sizes;
}

Runs::Stretch Runs::around(int64_t index) const {
  if (index < 0 || index >= length()) throw std::out_of_range(text("no index ", index));
  const int64_t base = index - (index % period());
  const int64_t run = std::ranges::upper_bound(starts_, index - base) - starts_.begin() - 1;
  Stretch stretch{pattern_[run].owner, base + starts_[run], base + starts_[run + 1]};
  if (pattern_.front().owner == pattern_.back().owner) {
    if (run == 0 && base > 0) stretch.begin -= pattern_.back().length;
    if (stretch.end == base + period() && stretch.end < length()) {
      stretch.end += pattern_.front().length;
    }
  }
  return stretch;
}

Runs Runs::scaled(int64_t times, int64_t per) const {
  std::vector<Run> pattern = pattern_;
  for (Run& run : pattern) run.length = multiply(run.length, times) / per;
  return {pattern, repeat_, ranks()};
}

Runs Runs::resized(int64_t length) const {
  if (const auto owner = sole_owner()) return {{{*owner, length}}, 1, ranks()};
  return {pattern_, pattern_.empty() ? 1 : length / period(), ranks()};
}

Runs Runs::sliced(int64_t start, int64_t count, int64_t step) const {
  // The slice repeats after this many indices, so no more of them need a look.
  const int64_t cycle = count > 0 ? period() / std::gcd(period(), step) : 1;
  const int64_t looked = count > 0 && count % cycle == 0 ? cycle : count;
  check_runs(std::min(static_cast<double>(looked), runs_within(((looked - 1) * step) + 1)));
  std::vector<Run> pattern;
  for (int64_t done = 0; done < looked;) {
    const int64_t index = start + (done * step);
    const Stretch stretch = around(index);
    const int64_t taken = std::min(looked - done, ceil_div(stretch.end - index, step));
    pattern.push_back({stretch.owner, taken});
    done += taken;
  }
  return {pattern, count > 0 ? count / looked : 1, ranks()};
}

Runs Runs::joined(const Runs& next) const {
  if (pattern_ == next.pattern_) return {pattern_, repeat_ + next.repeat_, ranks()};
  check_runs(runs_within(length()) + next.runs_within(next.length()));
  std::vector<Run> pattern;
  for (const Runs* part : {this, &next}) {
    for (int64_t i = 0; i < part->repeat_; ++i) {
      pattern.insert(pattern.end(), part->pattern_.begin(), part->pattern_.end());
    }
  }
  return {pattern, 1, ranks()};
}

bool Runs::operator==(const Runs& other) const {
  return repeat_ == other.repeat_ && ranks() == other.ranks() && pattern_ == other.pattern_;
}

size_t Runs::hash() const {
  size_t state = repeat_;
  for (const Run& run : pattern_) state = (((state * 1000003) + run.owner) * 1000003) + run.length;
  return state;
}

}  // namespace anyshard
