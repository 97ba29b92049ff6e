#include "layout/view.h"

#include <algorithm>

#include "layout/errors.h"
#include "layout/wording.h"

namespace anyshard {
namespace {

Cut cut_of(int64_t dim, Runs runs) { return {dim, std::make_shared<const Runs>(std::move(runs))}; }

// Any dimension would do where one rank owns everything. This picks the one that moved least.
int64_t nearest_dim(Ints shape, int64_t dim, Ints new_shape) {
  if (dim < std::ssize(new_shape) &&
      std::ranges::equal(shape.first(dim + 1), new_shape.first(dim + 1))) {
    return dim;
  }
  const int64_t before = product(shape.first(dim));
  int64_t last = 0;
  int64_t new_before = 1;
  for (int64_t d = 0; d < std::ssize(new_shape) && new_before <= before; ++d) {
    if (new_before == before && new_shape[d] == shape[dim]) return d;
    last = d;
    new_before *= new_shape[d];
  }
  return last;
}

std::variant<Cut, Obstacle> view_nonempty(Ints shape, const Cut& cut, Ints new_shape) {
  const Runs& runs = *cut.runs;
  if (runs.sole_owner()) {
    const int64_t dim = nearest_dim(shape, cut.dim, new_shape);
    return cut_of(dim, runs.resized(new_shape[dim]));
  }
  // Label each element with its owner. The new dimension to cut is the innermost one that holds
  // whole periods of that labelling, and the view is legal only if its stride divides every run.
  const int64_t inner = product(shape.subspan(cut.dim + 1));
  const int64_t period = runs.period() * inner;
  int64_t dim = std::ssize(new_shape) - 1;
  int64_t stride = 1;
  for (; (stride * new_shape[dim]) % period != 0; --dim) stride *= new_shape[dim];

  const auto& pattern = runs.pattern();
  const auto splits = [&](const Run& run) { return (run.length * inner) % stride != 0; };
  if (std::ranges::none_of(pattern, splits)) {
    return cut_of(dim, runs.scaled(inner, stride).resized(new_shape[dim]));
  }
  Obstacle obstacle{.new_dim = dim, .stride = stride};
  // Find a boundary that falls inside one index of the new dimension. The end of the old dimension
  // counts as one, since the next row starts again with the first owner.
  while ((obstacle.boundary * inner) % stride == 0 && obstacle.boundary < runs.length()) {
    obstacle.boundary = runs.around(obstacle.boundary).end;
  }
  if (stride % inner == 0 && shape[cut.dim] % (stride / inner) == 0) obstacle.unit = stride / inner;
  const int64_t first = pattern[0].length;
  if (stride % (first * inner) == 0 && std::ssize(pattern) == runs.ranks() &&
      runs.ranks() % (stride / (first * inner)) == 0 &&
      std::ranges::all_of(pattern, [&](const Run& run) { return run.length == first; })) {
    obstacle.ranks_within = stride / (first * inner);
  }
  return obstacle;
}

Shape zeros_as_ones(Ints shape) {
  Shape result(shape.begin(), shape.end());
  std::ranges::replace(result, 0, 1);
  return result;
}

}  // namespace

Shape view_shape(Ints shape, Ints requested) {
  const int64_t numel = product(shape);
  const auto invalid = [&](const char* why) {
    return std::runtime_error(
        text("shape ", tuple_text(requested), " is invalid for input of size ", numel, why));
  };
  Shape result(requested.begin(), requested.end());
  if (std::ranges::count(result, -1) > 1) throw invalid(": only one dimension can be inferred");
  if (std::ranges::any_of(result, [](int64_t length) { return length < -1; })) throw invalid("");
  if (const auto inferred = std::ranges::find(result, -1); inferred != result.end()) {
    const int64_t known = -product(result);
    if (known == 0) throw invalid(": with a length of 0, -1 could be any length");
    *inferred = numel / known;
  }
  if (product(result) != numel) throw invalid("");
  return result;
}

std::variant<Cut, Obstacle> view_cut(Ints shape, const Cut& cut, Ints new_shape) {
  if (product(shape) > 0) return view_nonempty(shape, cut, new_shape);
  // An empty tensor has no element that could be on the wrong rank, so its view always succeeds.
  const Shape ones = zeros_as_ones(shape);
  const Shape new_ones = zeros_as_ones(new_shape);
  int64_t dim = std::ranges::find(new_shape, 0) - new_shape.begin();
  if (product(ones) == product(new_ones)) {
    if (shape[cut.dim] == 0) {
      const int64_t nearest = nearest_dim(ones, cut.dim, new_ones);
      if (new_shape[nearest] == 0) dim = nearest;
    } else if (auto viewed = view_nonempty(ones, cut, new_ones); viewed.index() == 0) {
      if (new_shape[std::get<Cut>(viewed).dim] > 0) return viewed;
    }
  }
  return cut_of(dim, Runs({}, 1, cut.runs->ranks()));
}

}  // namespace anyshard
