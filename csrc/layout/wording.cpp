#include "layout/wording.h"

#include <algorithm>

#include "layout/errors.h"

namespace anyshard {
namespace {

constexpr size_t kMostListed = 16;

std::string listed(Ints values) {
  std::string result;
  for (size_t i = 0; i < std::min(values.size(), kMostListed); ++i) {
    result += text(i > 0 ? ", " : "", values[i]);
  }
  return result;
}

}  // namespace

std::string tuple_text(Ints values) {
  if (values.size() > kMostListed) return text("(", listed(values), ", ...)");
  return text("(", listed(values), values.size() == 1 ? ",)" : ")");
}

std::string ranks_text(Ints ranks) {
  if (ranks.size() == 1) return text("rank ", ranks[0]);
  if (ranks.size() > kMostListed + 1) {
    return text("ranks ", listed(ranks), " and ", ranks.size() - kMostListed, " more");
  }
  return text("ranks ", listed(ranks.first(ranks.size() - 1)), " and ", ranks.back());
}

std::string by_rank_text(const std::vector<std::string>& values) {
  std::vector<std::string> distinct;
  std::vector<Sizes> holders;
  for (int64_t rank = 0; rank < std::ssize(values); ++rank) {
    if (values[rank].empty()) continue;
    const auto at = std::ranges::find(distinct, values[rank]) - distinct.begin();
    if (at == std::ssize(distinct)) {
      distinct.push_back(values[rank]);
      holders.emplace_back();
    }
    holders[at].push_back(rank);
  }
  std::string result;
  for (size_t i = 0; i < distinct.size(); ++i) {
    if (i > 0) result += i + 1 == distinct.size() ? ", and " : ", ";
    result += text(distinct[i], " on ", ranks_text(holders[i]));
  }
  return result;
}

}  // namespace anyshard
