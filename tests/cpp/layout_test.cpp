#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "layout/dealing.h"
#include "layout/plan.h"

namespace anyshard {
namespace {

RunsPtr shared(Runs runs) { return std::make_shared<const Runs>(std::move(runs)); }

RunsPtr from_labels(const std::string& labels, int64_t ranks = 2) {
  std::vector<anyshard::Run> pattern;
  for (const char label : labels) pattern.push_back({label - '0', 1});
  return shared({pattern, 1, ranks});
}

std::string labels_of(const Runs& runs) {
  std::string labels;
  for (int64_t i = 0; i < runs.length(); ++i)
    labels += static_cast<char>('0' + runs.around(i).owner);
  return labels;
}

TEST(Runs, DealsInTurn) {
  EXPECT_EQ(labels_of(Runs::deal(Sizes{5, 3}, 1, 2)), "00000111");
  EXPECT_EQ(labels_of(Runs::deal(Sizes{2, 2}, 2, 2)), "00110011");
  EXPECT_EQ(labels_of(Runs::deal(Sizes{2, 2, 1, 1, 1, 1}, 1, 2)), "00110101");
  EXPECT_EQ(labels_of(Runs::deal(Sizes{2, 4, 2, 0}, 1, 2)), "00111100");
}

TEST(Runs, FindsTheShortestPeriodCyclically) {
  const RunsPtr runs = from_labels("010010");
  EXPECT_EQ(runs->sizes(), (Sizes{1, 1, 1, 0}));
  EXPECT_EQ(runs->repeat(), 2);
  EXPECT_EQ(runs->around(3).begin, 2);
  EXPECT_EQ(runs->around(2).end, 4);
  EXPECT_EQ(Runs::deal(Sizes{0, 2}, 4, 2), Runs::deal(Sizes{0, 8}, 1, 2));
}

TEST(Runs, EveryShortPatternHasItsShortestPeriod) {
  for (size_t length = 1; length <= 12; ++length) {
    for (unsigned bits = 1; bits + 1 < (1U << length); ++bits) {
      std::string labels;
      for (size_t i = 0; i < length; ++i) labels += ((bits >> i) & 1) != 0 ? '1' : '0';
      const RunsPtr runs = from_labels(labels);
      ASSERT_EQ(labels_of(*runs), labels);
      ASSERT_EQ(runs->period(), (labels + labels).find(labels, 1)) << labels;
      ASSERT_EQ(Runs::deal(runs->sizes(), runs->repeat(), 2), *runs);
    }
  }
}

TEST(Runs, SlicesAndJoinsAsItsLabelsDo) {
  const std::string labels = "001010010100101";
  for (int64_t step = 1; step < 7; ++step) {
    for (int64_t start = 0; start < 15; ++start) {
      std::string expected;
      for (int64_t i = start; i < 15; i += step) {
        expected += labels[i];
        const Runs slice = from_labels(labels)->sliced(start, std::ssize(expected), step);
        ASSERT_EQ(slice, *from_labels(expected));
        ASSERT_EQ(slice.joined(*from_labels("0101")), *from_labels(expected + "0101"));
      }
    }
  }
}

TEST(Dealing, UnitsAreEvenAndChunksAreNot) {
  EXPECT_EQ(deal(10, {.ranks = 4}, {}).sizes(), (Sizes{3, 3, 3, 1}));
  EXPECT_EQ(deal(10, {.ranks = 4, .unit = 1}, {}).sizes(), (Sizes{3, 3, 2, 2}));
  EXPECT_EQ(deal(768, {.ranks = 5, .unit = 64}, {}).sizes(), (Sizes{192, 192, 128, 128, 128}));
  EXPECT_THROW(deal(10, {.ranks = 2, .unit = 4}, {}), std::invalid_argument);
}

TEST(Dealing, NestsInEarlierCuts) {
  EXPECT_EQ(labels_of(deal(5, {.ranks = 2}, std::array{from_labels("00011")})), "00101");
  EXPECT_EQ(labels_of(deal(6, {.ranks = 2}, std::array{from_labels("001001")})), "000111");
  EXPECT_THROW(deal(8, {.ranks = 2, .unit = 2}, std::array{from_labels("00011111")}),
               std::invalid_argument);
  const RunsPtr vast = shared(Runs::deal(Sizes{1, 1}, 1L << 40, 2));
  EXPECT_EQ(deal(1L << 41, {.ranks = 2}, std::array{vast}).sizes(), (Sizes{1L << 40, 1L << 40}));
}

TEST(View, FlattensAColumnShardAndSaysWhatForbidsAHead) {
  const auto flat = view_cut(Shape{2, 4}, {1, from_labels("0011")}, Shape{8});
  EXPECT_EQ(labels_of(*std::get<Cut>(flat).runs), "00110011");
  const Cut chunks{1, shared(deal(768, {.ranks = 5}, {}))};
  const auto obstacle = std::get<Obstacle>(view_cut(Shape{4, 768}, chunks, Shape{4, 12, 64}));
  EXPECT_EQ((Sizes{obstacle.boundary, obstacle.stride, obstacle.unit}), (Sizes{154, 64, 64}));
}

void expand(const Overlap& overlap, size_t loop, Move at,
            std::vector<std::pair<int64_t, int64_t>>& out) {
  if (loop == overlap.loops.size()) {
    for (int64_t i = 0; i < overlap.length; ++i) out.emplace_back(at.from + i, at.to + i);
    return;
  }
  const auto [count, stride] = overlap.loops[loop];
  for (int64_t i = 0; i < count; ++i) {
    expand(overlap, loop + 1, {at.from + (i * stride.from), at.to + (i * stride.to)}, out);
  }
}

TEST(Holding, OverlapsMatchBruteForce) {
  constexpr int64_t kLength = 360;
  std::mt19937 random(0);
  const auto random_runs = [&] {
    const int64_t period = std::array{2, 3, 4, 6, 12, 15, 60, 120, 360}[random() % 9];
    const auto a = static_cast<int64_t>(random() % (period + 1));
    const auto b = static_cast<int64_t>(random() % (period - a + 1));
    return Runs::deal(Sizes{a, b, period - a - b, 0}, kLength / period, 2);
  };
  for (int trial = 0; trial < 3000; ++trial) {
    const std::array runs{random_runs(), random_runs(), random_runs(), random_runs()};
    std::array<Shares, 2> sides;
    for (const Runs& cut : runs) {
      if (random() % 4 != 0)
        sides[random() % 2].push_back({&cut, static_cast<int64_t>(random() % 2)});
    }
    std::vector<std::pair<int64_t, int64_t>> expected, found;
    std::array<Sizes, 2> held;
    for (int64_t i = 0; i < kLength; ++i) {
      const auto has = [i](const Share& s) { return s.runs->around(i).owner == s.owner; };
      const std::array in{std::ranges::all_of(sides[0], has), std::ranges::all_of(sides[1], has)};
      if (in[0] && in[1]) expected.emplace_back(held[0].size(), held[1].size());
      for (const int side : {0, 1}) held[side].insert(held[side].end(), in[side] ? 1 : 0, i);
    }
    for (const Overlap& overlap : overlaps(kLength, sides[0], sides[1])) {
      expand(overlap, 0, overlap.start, found);
    }
    std::ranges::sort(found);
    ASSERT_EQ(found, expected);
    ASSERT_EQ(count_held(kLength, sides[0]), std::ssize(held[0]));
    Sizes listed;
    for (const auto [start, length] : held_stretches(kLength, sides[0])) {
      for (int64_t i = 0; i < length; ++i) listed.push_back(start + i);
    }
    ASSERT_EQ(listed, held[0]);
  }
}

TEST(Plan, FollowsTheRunsAndNotTheSize) {
  const int64_t side = 1L << 20;
  const RunsPtr even = shared(deal(side, {.ranks = 4096}, {}));
  const Plan plan = plan_redistribution(Shape{side, side}, Shape{4096}, {Cut{0, even}},
                                        {Cut{1, even}}, {Route::Any}, 7);
  ASSERT_EQ(plan.sends.size(), 4096);
  EXPECT_EQ(plan.receives[9].size, 256 * 256);
  const RunsPtr flat = shared(even->resized(side * side));
  EXPECT_EQ(overlaps(side * side, {{flat.get(), 3}}, {}).size(), 1);
}

}  // namespace
}  // namespace anyshard
