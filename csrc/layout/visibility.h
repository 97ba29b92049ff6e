// Which keys a query attends to, by their global positions.
#pragma once

#include "layout/spans.h"

namespace anyshard {

struct Visibility {
  Sizes ends;  // of the documents, ascending; the last is the number of keys
  bool causal = false;
  int64_t window = 0;  // 0 for none

  // The keys that `query` attends to. Neither end of that span decreases from one query to the
  // next. If there are more queries than keys, which needs a single document, the extra ones belong
  // to it.
  [[nodiscard]] Span keys_of(int64_t query) const {
    const auto end = std::ranges::upper_bound(ends.begin(), ends.end() - 1, query);
    Span keys{end == ends.begin() ? 0 : end[-1], *end};
    if (window > 0) keys = Span{query - window + 1, query + window}.within(keys.begin, keys.end);
    if (causal) keys.end = std::min(keys.end, query + 1);
    return keys;
  }
};

}  // namespace anyshard
