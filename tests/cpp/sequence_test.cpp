#include <gtest/gtest.h>

#include <random>

#include "layout/balance.h"
#include "layout/ring.h"
#include "layout/tiles.h"

namespace anyshard {
namespace {

Sizes listed(const Spans& spans) {
  Sizes indices;
  for (const Span& span : spans) {
    for (int64_t i = span.begin; i < span.end; ++i) indices.push_back(i);
  }
  return indices;
}

bool attends(const Visibility& visibility, int64_t query, int64_t key) {
  const auto document = [&](int64_t i) { return std::ranges::upper_bound(visibility.ends, i); };
  return document(query) == document(key) && (!visibility.causal || key <= query) &&
         (visibility.window == 0 || std::abs(query - key) < visibility.window);
}

// Counts each pair that the tiles of these keys cover, in a matrix of all positions.
void cover(const Ring& ring, const Spans& keys, std::vector<int>& counts) {
  const Sizes rows = listed(ring.queries);
  const Sizes columns = listed(keys);
  for (const Tile& tile : tiles_of(ring.visibility, ring.queries, keys, {200, 128})) {
    ASSERT_LE(std::max(tile.rows.length(), tile.columns.length()), 200);
    for (int64_t i = 0; i < tile.rows.length(); ++i) {
      Span seen{0, tile.causal ? i + 1 : tile.columns.length()};
      if (!tile.ends.empty()) seen = {tile.begins.at(i), tile.ends.at(i)};
      for (int64_t j = seen.begin; j < seen.end; ++j) {
        const int64_t row = rows.at(tile.rows.begin + i);
        ++counts.at((row * ring.visibility.ends.back()) + columns.at(tile.columns.begin + j));
      }
    }
  }
}

TEST(Sequence, TheRingsTilesCoverEachAttendedPairOnce) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  const auto below = [&](int64_t n) { return static_cast<int64_t>(random() % n); };
  for (int trial = 0; trial < 24; ++trial) {
    Visibility visibility{{1 + below(900)}, trial % 2 == 0, trial % 3 == 0 ? 1 + below(700) : 0};
    while (below(2) > 0) visibility.ends.push_back(visibility.ends.back() + below(100));
    const int64_t length = visibility.ends.back();
    const Sizes mesh{1 + below(4)};
    const Positions all{
        0, length, {Cut{0, std::make_shared<Runs>(balance(visibility, mesh[0], 1 + below(40)))}}};
    std::vector<Ring> rings;
    for (int64_t rank = 0; rank < mesh[0]; ++rank) {
      rings.push_back(plan_ring(mesh, Sizes{rank}, Sizes{0}, all, all, visibility, 50));
    }
    std::vector<int> counts(length * length);
    for (const Ring& ring : rings) {
      cover(ring, ring.keys, counts);
      for (size_t i = 0; i < ring.rounds.size(); ++i) {
        const Ring& sender = rings[ring.rounds[i].from];
        const Sizes held = listed(sender.keys);
        Sizes sent = listed(sender.rounds.at(i).sent);
        for (int64_t& position : sent) position = held.at(position);
        ASSERT_EQ(sent, listed(ring.rounds[i].received));
        cover(ring, ring.rounds[i].received, counts);
      }
    }
    int64_t wrong = 0;
    for (int64_t i = 0; i < length * length; ++i) {
      wrong += counts[i] != (attends(visibility, i / length, i % length) ? 1 : 0) ? 1 : 0;
    }
    ASSERT_EQ(wrong, 0) << "trial " << trial;
  }
}

}  // namespace
}  // namespace anyshard
