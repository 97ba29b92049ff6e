#include "layout/tiles.h"

namespace anyshard {
namespace {

// Fewer rows than this are not worth a call of their own, and share a masked tile.
constexpr int64_t kLeastRows = 64;
constexpr int64_t kRaggedRows = 128;

// Turns non-decreasing global positions into positions among `keys`.
class Counter {
 public:
  explicit Counter(const Spans& keys) : next_(keys.begin()), end_(keys.end()) {}

  int64_t below(int64_t position) {
    for (; next_ != end_ && next_->end <= position; ++next_) passed_ += next_->length();
    return passed_ + (next_ != end_ ? std::max<int64_t>(position - next_->begin, 0) : 0);
  }

 private:
  Spans::const_iterator next_, end_;
  int64_t passed_ = 0;
};

struct Tiler {
  Spans seen;  // by each row
  Sides sides;
  std::vector<Tile> tiles = {};

  // The end of the rows from `first` on that start at the same key, and each see `growth` more keys
  // than the row before.
  [[nodiscard]] int64_t end_of_pattern(int64_t first, int64_t growth) const {
    int64_t row = first + 1;
    while (row < std::ssize(seen) && seen[row].begin == seen[first].begin &&
           seen[row].end == seen[row - 1].end + growth) {
      ++row;
    }
    return row;
  }

  template <class Visit>
  void for_each_part(Span span, Visit visit) const {
    const int64_t parts = span.length() > 0 ? ceil_div(span.length(), sides.any) : 0;
    for (int64_t i = 0; i < parts; ++i) {
      visit(Span{span.begin + (span.length() * i / parts),
                 span.begin + (span.length() * (i + 1) / parts)});
    }
  }

  void add_full(Span rows, Span columns) {
    for_each_part(columns, [&](Span part) { tiles.push_back({rows, part}); });
  }

  void add_masked(Span rows, Span columns) {
    for_each_part(columns, [&](Span part) {
      Tile& tile = tiles.emplace_back(Tile{rows, part});
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const Span own = seen[row].within(part.begin, part.end);
        tile.begins.push_back(own.begin - part.begin);
        tile.ends.push_back(own.end - part.begin);
      }
    });
  }

  // Each row sees one key more than the last.
  void add_staircase(Span rows) {
    const int64_t corner = seen[rows.begin].end - 1;
    add_full(rows, {seen[rows.begin].begin, corner});
    add_triangle(rows, corner);
  }

  void add_triangle(Span rows, int64_t corner) {
    if (rows.length() <= sides.causal) {
      tiles.push_back({rows, {corner, corner + rows.length()}, true});
      return;
    }
    const int64_t half = ceil_div(rows.length() / 2, kLeastRows) * kLeastRows;
    add_triangle({rows.begin, rows.begin + half}, corner);
    add_full({rows.begin + half, rows.end}, {corner, corner + half});
    add_triangle({rows.begin + half, rows.end}, corner + half);
  }

  void add_ragged(Span rows) {
    const Span first = seen[rows.begin];
    const Span last = seen[rows.end - 1];
    if (const Span common{last.begin, first.end}; common.length() >= 4 * kRaggedRows) {
      add_masked(rows, {first.begin, common.begin});
      add_full(rows, common);
      add_masked(rows, {common.end, last.end});
    } else {
      add_masked(rows, {first.begin, last.end});
    }
  }

  // Covers some rows from `row` on, and gives the next.
  int64_t cover_from(int64_t row) {
    if (seen[row].length() <= 0) return row + 1;
    const int64_t count = std::ssize(seen);
    const auto is_worth_it = [&](int64_t first, int64_t end) {
      return end - first >= kLeastRows || (first == row && end == count);
    };
    if (const int64_t end = end_of_pattern(row, 0); is_worth_it(row, end)) {
      for_each_part({row, end}, [&](Span rows) { add_full(rows, seen[row]); });
      return end;
    }
    if (const int64_t end = end_of_pattern(row, 1); is_worth_it(row, end)) {
      for_each_part({row, end}, [&](Span rows) { add_staircase(rows); });
      return end;
    }
    int64_t end = row + 1;
    while (end < std::min(count, row + kRaggedRows) && seen[end].length() > 0 &&
           !is_worth_it(end, std::max(end_of_pattern(end, 0), end_of_pattern(end, 1)))) {
      ++end;
    }
    add_ragged({row, end});
    return end;
  }
};

}  // namespace

std::vector<Tile> tiles_of(const Visibility& visibility, const Spans& queries, const Spans& keys,
                           Sides sides) {
  if (keys.empty()) return {};
  Tiler tiler{{}, sides};
  Counter begins(keys);
  Counter ends(keys);
  for (const Span& span : queries) {
    for (int64_t query = span.begin; query < span.end; ++query) {
      const Span seen = visibility.keys_of(query);
      tiler.seen.push_back({begins.below(seen.begin), ends.below(seen.end)});
    }
  }
  for (int64_t row = 0; row < std::ssize(tiler.seen);) row = tiler.cover_from(row);
  return std::move(tiler.tiles);
}

}  // namespace anyshard
