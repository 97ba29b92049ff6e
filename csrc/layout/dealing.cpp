#include "layout/dealing.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>

#include "layout/limits.h"

namespace anyshard {
namespace {

// The first boundary that is not a multiple of `unit`. Two periods show it if there is one.
std::optional<int64_t> boundary_inside(const Runs& runs, int64_t unit) {
  const int64_t last = runs.repeat() > 2 ? 2 * runs.period() : runs.length() - 1;
  for (int64_t at = 0; at < runs.length();) {
    at = runs.around(at).end;
    if (at > last) break;
    if (at % unit != 0) return at;
  }
  return std::nullopt;
}

// By largest remainder, and among equal remainders earlier ranks first.
Sizes in_proportion(int64_t blocks, const std::vector<double>& shares) {
  const long double total = std::accumulate(shares.begin(), shares.end(), 0.0L);
  Sizes counts;
  std::vector<std::pair<long double, size_t>> claims;  // the strongest sorts first
  for (size_t rank = 0; rank < shares.size(); ++rank) {
    const long double scaled = static_cast<long double>(blocks) * shares[rank];
    const long double remainder = std::fmod(scaled, total);
    counts.push_back(std::llround((scaled - remainder) / total));
    if (shares[rank] > 0) claims.emplace_back(-remainder, rank);
  }
  std::ranges::sort(claims);
  // Rounding can leave the count a little off either way, at lengths near 2^63.
  const int64_t left = std::accumulate(counts.begin(), counts.end(), blocks, std::minus<>());
  for (int64_t i = 0; i < std::abs(left); ++i) {
    counts[claims[static_cast<size_t>(i) % claims.size()].second] += left > 0 ? 1 : -1;
  }
  return counts;
}

void deal_once(int64_t length, const Dealing& how, std::vector<Run>& runs) {
  if (!how.shares.empty()) {
    const int64_t unit = std::max<int64_t>(how.unit, 1);
    const Sizes counts = in_proportion(length / unit, how.shares);
    for (int64_t rank = 0; rank < how.ranks; ++rank) append(runs, {rank, counts[rank] * unit});
    return;
  }
  if (how.unit == 0) {
    const Sizes sizes = chunk_sizes(length, how.ranks);
    for (int64_t rank = 0; rank < how.ranks; ++rank) append(runs, {rank, sizes[rank]});
    return;
  }
  const int64_t blocks = length / how.unit;
  for (int64_t rank = 0; rank < how.ranks; ++rank) {
    append(runs, {rank, ((blocks / how.ranks) + (rank < blocks % how.ranks ? 1 : 0)) * how.unit});
  }
}

std::vector<Run> deal_piece(int64_t length, const Dealing& how) {
  check_runs(static_cast<double>(how.split_factor) * static_cast<double>(how.ranks));
  std::vector<Run> runs;
  for (const int64_t part : chunk_sizes(length, how.split_factor)) deal_once(part, how, runs);
  return runs;
}

// The pieces that the earlier cuts leave, in [begin, end), as runs whose owners number the pieces.
std::vector<Run> pieces_in(std::span<const RunsPtr> earlier, int64_t begin, int64_t end) {
  std::vector<Run> runs;
  while (begin < end) {
    Run run{0, end - begin};
    for (const RunsPtr& cut : earlier) {
      const Runs::Stretch stretch = cut->around(begin);
      run = {(run.owner * cut->ranks()) + stretch.owner, std::min(run.length, stretch.end - begin)};
    }
    runs.push_back(run);
    begin += run.length;
  }
  return runs;
}

// A piece that earlier mesh dimensions left: its length within one period, and its runs that are
// still to be handed out, last first.
struct Piece {
  int64_t per_period = 0;
  std::vector<Run> left;

  int64_t take(int64_t most) {
    const int64_t taken = std::min(most, left.back().length);
    left.back().length -= taken;
    if (left.back().length == 0) left.pop_back();
    return taken;
  }
};

// Deals each piece of `period` repeated `periods` times, and adds the result in global order.
void deal_nested(const std::vector<Run>& period, int64_t periods, const Dealing& how,
                 std::vector<Run>& result) {
  std::map<int64_t, Piece> pieces;
  int64_t period_length = 0;
  for (const Run& run : period) {
    pieces[run.owner].per_period += run.length;
    period_length += run.length;
  }
  for (auto& [number, piece] : pieces) {
    piece.left = deal_piece(piece.per_period * periods, how);
    std::ranges::reverse(piece.left);
  }
  while (periods > 0) {
    // While every piece goes to the same rank, whole periods are one run, however many.
    const int64_t owner = pieces.begin()->second.left.back().owner;
    int64_t whole = periods;
    for (const auto& [number, piece] : pieces) {
      const Run& next = piece.left.back();
      whole = next.owner == owner ? std::min(whole, next.length / piece.per_period) : 0;
    }
    if (whole > 0) {
      for (auto& [number, piece] : pieces) piece.take(whole * piece.per_period);
      append(result, {owner, whole * period_length});
      periods -= whole;
      continue;
    }
    for (const Run& run : period) {
      Piece& piece = pieces[run.owner];
      for (int64_t rest = run.length; rest > 0;) {
        const int64_t next = piece.left.back().owner;
        const int64_t taken = piece.take(rest);
        append(result, {next, taken});
        rest -= taken;
      }
    }
    --periods;
  }
}

}  // namespace

void check_whole_blocks(int64_t unit, std::span<const RunsPtr> earlier) {
  for (const RunsPtr& cut : earlier) {
    if (const auto at = boundary_inside(*cut, unit)) {
      throw std::invalid_argument(text("an earlier mesh dimension cuts it at ", *at,
                                       ", inside a block of ", unit, ". Give that one unit=", unit,
                                       " too"));
    }
  }
}

Runs deal(int64_t length, const Dealing& how, std::span<const RunsPtr> earlier) {
  const int64_t step = multiply(std::max<int64_t>(how.unit, 1), how.repeat);
  if (length % step != 0) {
    throw std::invalid_argument(text(
        "its length, ", length, ", is not a multiple of ",
        how.unit > 0 ? text("unit * repeat = ", how.unit, " * ", how.repeat, " = ") : "repeat = ",
        step));
  }
  if (length == 0) return {{}, 1, how.ranks};
  if (how.unit > 1) check_whole_blocks(how.unit, earlier);

  // An earlier cut changes nothing if all its boundaries fall between the repeats.
  const int64_t part = length / how.repeat;
  std::vector<RunsPtr> cuts;
  int64_t period = 1;
  for (const RunsPtr& cut : earlier) {
    if (!boundary_inside(*cut, part)) continue;
    cuts.push_back(cut);
    period = std::lcm(period, cut->period());
  }
  if (cuts.empty()) return {deal_piece(part, how), how.repeat, how.ranks};

  std::vector<Run> result;
  const int64_t span = std::lcm(period, part);
  const int64_t parts = span / part;
  double listed = static_cast<double>(parts) * static_cast<double>(how.ranks);
  for (const RunsPtr& cut : cuts) listed += cut->runs_within(parts == 1 ? period : span);
  check_runs(listed);
  if (parts == 1) {
    deal_nested(pieces_in(cuts, 0, period), part / period, how, result);
  } else {
    for (int64_t at = 0; at < span; at += part) {
      deal_nested(pieces_in(cuts, at, at + part), 1, how, result);
    }
  }
  return {result, length / span, how.ranks};
}

}  // namespace anyshard
