// Who owns each index of one tensor dimension, along one mesh dimension.
#pragma once

#include <memory>
#include <optional>

#include "layout/shape.h"

namespace anyshard {

struct Run {
  int64_t owner = 0;
  int64_t length = 0;

  bool operator==(const Run&) const = default;
};

// A pattern of runs, repeated. It is always canonical: no run is empty, neighbours have different
// owners, and the pattern is the shortest there is. One owner of everything is one run, once.
class Runs {
 public:
  Runs(const std::vector<Run>& pattern, int64_t repeat, int64_t ranks);

  // Deals runs of these lengths to the ranks in turn.
  static Runs deal(Ints sizes, int64_t repeat, int64_t ranks);

  [[nodiscard]] const std::vector<Run>& pattern() const { return pattern_; }
  [[nodiscard]] int64_t repeat() const { return repeat_; }
  [[nodiscard]] int64_t ranks() const { return std::ssize(by_owner_); }
  [[nodiscard]] int64_t period() const { return starts_.back(); }
  [[nodiscard]] int64_t length() const { return period() * repeat_; }
  [[nodiscard]] std::optional<int64_t> sole_owner() const;

  // About how many runs there are in `span` consecutive indices.
  [[nodiscard]] double runs_within(int64_t span) const;

  // The shortest list from which `deal` makes the pattern.
  [[nodiscard]] Sizes sizes() const;

  // Where run i of the pattern starts, and which runs are `owner`'s.
  [[nodiscard]] int64_t start_of(int64_t run) const { return starts_[run]; }
  [[nodiscard]] Ints runs_of(int64_t owner) const { return by_owner_.at(owner); }

  // The longest stretch of indices with one owner around `index`.
  struct Stretch {
    int64_t owner, begin, end;
  };
  [[nodiscard]] Stretch around(int64_t index) const;

  // Each index becomes `times / per` of them. `per` divides every run's length times `times`.
  [[nodiscard]] Runs scaled(int64_t times, int64_t per = 1) const;
  // The pattern over and over, up to a length that is a multiple of its period.
  [[nodiscard]] Runs resized(int64_t length) const;

  // The owners of `count` indices, from `start` on in steps of `step`.
  [[nodiscard]] Runs sliced(int64_t start, int64_t count, int64_t step) const;
  // The owners of this dimension and then of `next`.
  [[nodiscard]] Runs joined(const Runs& next) const;

  bool operator==(const Runs& other) const;
  [[nodiscard]] size_t hash() const;

 private:
  std::vector<Run> pattern_;
  int64_t repeat_ = 1;
  std::vector<int64_t> starts_;  // of each run, and the period
  std::vector<Sizes> by_owner_;
};

using RunsPtr = std::shared_ptr<const Runs>;

// Adds a run to the end of a list, and keeps it merged.
void append(std::vector<Run>& runs, Run run);

}  // namespace anyshard
