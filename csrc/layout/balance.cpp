#include "layout/balance.h"

#include <cmath>
#include <map>
#include <numeric>
#include <utility>

#include "layout/limits.h"

namespace anyshard {
namespace {

// The sequence is dealt in blocks. A long one gets longer blocks, which bounds the time.
constexpr int64_t kMostBlocks = int64_t{1} << 18;
constexpr double kEvenEnough = 0.005;    // to take the next blocks as they come
constexpr double kWorthMoreRuns = 0.03;  // to trade single blocks
constexpr int64_t kMostTrades = 4096;

// How many keys the first `tokens` queries of a document attend to.
double pairs_of(const Visibility& visibility, double length, double tokens) {
  const double reach = visibility.window > 0 ? static_cast<double>(visibility.window) : length;
  const auto behind = [&](double count) {  // each query itself, and those before it
    const double growing = std::min(count, reach);
    return (growing * (growing + 1) / 2) + ((count - growing) * reach);
  };
  if (visibility.causal) return behind(tokens);
  return behind(tokens) + (behind(length) - behind(length - tokens)) - tokens;
}

std::vector<double> costs_of_blocks(const Visibility& visibility, int64_t block) {
  std::vector<double> costs(ceil_div(visibility.ends.back(), block));
  int64_t begin = 0;
  for (const int64_t end : visibility.ends) {
    const auto up_to = [&](int64_t position) {
      return pairs_of(visibility, static_cast<double>(end - begin),
                      static_cast<double>(position - begin));
    };
    for (int64_t at = begin; at < end;) {
      const int64_t next = at + std::min(block - (at % block), end - at);
      costs[at / block] += up_to(next) - up_to(at);
      at = next;
    }
    begin = end;
  }
  return costs;
}

// Arranges the blocks in a circle, and lets each rank in turn take one arc with its share of those
// that are left. The arcs' costs average to a fair share and change little from one start to the
// next, so some arc is fair. For one causal document this gives the usual zigzag.
Sizes owners_by_arcs(const std::vector<double>& costs, int64_t ranks) {
  Sizes owners(costs.size());
  Sizes left(costs.size());
  std::iota(left.begin(), left.end(), 0);
  for (int64_t rank = 0; !left.empty(); ++rank) {
    const int64_t count = std::ssize(left);
    const int64_t taken = ceil_div(count, ranks - rank);
    double total = 0;
    double cost = 0;
    for (int64_t i = 0; i < count; ++i) {
      total += costs[left[i]];
      if (i + 1 == taken) cost = total;
    }
    const double fair = total / static_cast<double>(ranks - rank);
    int64_t best = 0;
    double least = std::abs(cost - fair);
    // Backwards, so that of two equally good arcs the one that joins both ends is found first.
    for (int64_t first = count - 1; first > 0 && (best > 0 || least > kEvenEnough * fair);
         --first) {
      const int64_t dropped = first + taken;
      cost += costs[left[first]] - costs[left[dropped < count ? dropped : dropped - count]];
      if (std::abs(cost - fair) < least)
        std::tie(best, least) = std::pair(first, std::abs(cost - fair));
    }
    for (int64_t i = 0; i < taken; ++i) owners[std::exchange(left[(best + i) % count], -1)] = rank;
    std::erase(left, -1);
  }
  return owners;
}

// Where single blocks weigh much, the busiest or idlest rank trades one with whichever rank that
// helps most. Gives false if all is even enough, or no trade helps.
bool trade(const std::vector<double>& costs, Sizes& owners, std::vector<double>& loads) {
  const double fair = std::reduce(loads.begin(), loads.end()) / static_cast<double>(loads.size());
  const auto off = [&](double load) { return std::abs(load - fair); };
  const int64_t worst = std::ranges::max_element(loads, {}, off) - loads.begin();
  if (off(loads[worst]) <= kWorthMoreRuns * fair) return false;
  std::vector<std::pair<double, int64_t>> own;
  for (int64_t i = 0; i < std::ssize(costs); ++i) {
    if (owners[i] == worst) own.emplace_back(costs[i], i);
  }
  std::ranges::sort(own);
  double best = 1e-9 * fair * fair;
  std::optional<std::pair<int64_t, int64_t>> chosen;
  for (int64_t theirs = 0; theirs < std::ssize(costs); ++theirs) {
    const double gap = loads[worst] - loads[owners[theirs]];
    const auto ideal =
        std::ranges::lower_bound(own, std::pair(costs[theirs] + (gap / 2), int64_t{0}));
    for (auto ours = ideal - (ideal > own.begin() ? 1 : 0); ours <= ideal && ours < own.end();
         ++ours) {
      const double moved = ours->first - costs[theirs];
      // `gain` is half of the amount by which this trade lowers the sum of the squared loads.
      if (const double gain = moved * (gap - moved); gain > best) {
        best = gain;
        chosen = {ours->second, theirs};
      }
    }
  }
  if (!chosen) return false;
  const auto [ours, theirs] = *chosen;
  loads[worst] -= costs[ours] - costs[theirs];
  loads[owners[theirs]] += costs[ours] - costs[theirs];
  std::swap(owners[ours], owners[theirs]);
  return true;
}

}  // namespace

Runs balance(const Visibility& visibility, int64_t ranks, int64_t unit) {
  if (ranks > kMostBalancedRanks) {
    throw std::invalid_argument(
        text("balance deals to at most ", kMostBalancedRanks, " ranks, not ", ranks));
  }
  const int64_t length = visibility.ends.back();
  const int64_t block = unit * std::max<int64_t>(ceil_div(ceil_div(length, unit), kMostBlocks), 1);
  const std::vector<double> costs = costs_of_blocks(visibility, block);
  Sizes owners = owners_by_arcs(costs, ranks);
  std::vector<double> loads(ranks);
  for (size_t i = 0; i < costs.size(); ++i) loads[owners[i]] += costs[i];
  for (int64_t trades = 0; trades < kMostTrades && trade(costs, owners, loads);) ++trades;
  std::vector<Run> runs;
  std::map<int64_t, int64_t> numbers;  // in the order of their first blocks
  for (int64_t i = 0; i < std::ssize(owners); ++i) {
    const int64_t rank = numbers.emplace(owners[i], numbers.size()).first->second;
    append(runs, {rank, std::min(block, length - (i * block))});
  }
  return {runs, 1, ranks};
}

}  // namespace anyshard
