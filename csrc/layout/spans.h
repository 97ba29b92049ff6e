// Sets of indices, as ascending spans.
#pragma once

#include <algorithm>

#include "layout/holding.h"

namespace anyshard {

struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] int64_t length() const { return end - begin; }
  [[nodiscard]] Span within(int64_t first, int64_t last) const {
    return {std::clamp(begin, first, last), std::clamp(end, first, last)};
  }
};
using Spans = std::vector<Span>;

// For spans that come in the order of their beginnings.
inline void unite(Spans& spans, Span next) {
  if (next.length() <= 0) return;
  if (spans.empty() || spans.back().end < next.begin) spans.push_back(next);
  spans.back().end = std::max(spans.back().end, next.end);
}

inline int64_t count_of(const Spans& spans) {
  int64_t count = 0;
  for (const Span& span : spans) count += span.length();
  return count;
}

inline Spans held_spans(int64_t length, const Shares& shares) {
  Spans spans;
  for (const Block& block : held_stretches(length, shares)) {
    spans.push_back({block.offset, block.offset + block.length});
  }
  return spans;
}

// Calls visit(span, position) for each part of `wanted` that is `held`, with its place in the
// piece.
template <class Visit>
void for_each_held(const Spans& held, const Spans& wanted, Visit visit) {
  auto next = wanted.begin();
  int64_t position = 0;
  for (const Span& own : held) {
    while (next != wanted.end() && next->end <= own.begin) ++next;
    for (auto each = next; each != wanted.end() && each->begin < own.end; ++each) {
      const Span both = each->within(own.begin, own.end);
      visit(both, position + both.begin - own.begin);
    }
    position += own.length();
  }
}

}  // namespace anyshard
