#include "comm/handshake/origin.h"

#include <cmath>
#include <map>
#include <mutex>
#include <ranges>
#include <set>
#include <unordered_set>

#include "comm/group.h"
#include "kernels/checksum.h"

namespace anyshard {
namespace {

constexpr int kMostDepth = 128;
// When old claims are merged, this many of the newest stay separate, so that an error can name
// them.
constexpr size_t kKept = 32;
// Rounding errors add up like a random walk, so the tolerance of merged claims grows with the
// square root of their count. Past this count the sum is scaled down instead. An optimizer's state
// merges its own history again and again, and would otherwise end up tolerating anything.
constexpr double kMostCount = 16384;

MeshDims open_of(const ClaimsPtr& claims) {
  return claims ? claims->open.load(std::memory_order_relaxed) : 0;
}

// Visits each node that still has to be checked along any of the mesh dimensions `dims`, once and
// oldest first.
template <class Visit>
void for_each_open(const ClaimsPtr& root, MeshDims dims, Visit visit) {
  // Most collectives have only a few nodes, so search a list first, and build a hash set only if it
  // grows.
  c10::SmallVector<const Claims*, 48> first;
  std::unordered_set<const Claims*> rest;
  const auto walk = [&](const auto& self, const ClaimsPtr& node) -> void {
    if ((open_of(node) & dims) == 0 || std::ranges::count(first, node.get()) > 0) return;
    if (first.size() < first.capacity()) {
      first.push_back(node.get());
    } else if (!rest.insert(node.get()).second) {
      return;
    }
    for (const ClaimsPtr& part : node->parts) self(self, part);
    visit(node);
  };
  walk(walk, root);
}

std::vector<ClaimsPtr> leaves_of(const ClaimsPtr& root, MeshDims dims = kAllDims) {
  std::vector<ClaimsPtr> leaves;
  for_each_open(root, dims, [&](const ClaimsPtr& node) {
    if (node->claim) leaves.push_back(node);
  });
  return leaves;
}

template <class Range>
Claim added_up(const Range& claims) {
  const Claim& first = *claims.begin();
  Claim sum{.kind = Claim::kEarlier,
            .is_assignment = first.is_assignment,
            .may_be_alone = true,
            .count = 0,
            .operation = first.operation};
  for (const Claim& each : claims) {
    sum.may_be_alone = sum.may_be_alone && each.may_be_alone;
    sum.is_of_values = sum.is_of_values || each.is_of_values;
    sum.key = mixed(sum.key, each.key);
    sum.values.exact = mixed(sum.values.exact, each.values.exact);
    if (each.values.tolerance == 0) continue;
    sum.count += each.count;
    // Each number of the fingerprint gets a pseudo-random sign, so that the errors of different
    // claims do not cancel in the sum.
    const double unit = std::sqrt(each.count) / each.values.tolerance;
    for (size_t i = 0; i < sum.values.lanes.size(); ++i) {
      sum.values.lanes[i] +=
          each.values.lanes[i] * (((sum.key >> (32 + i)) & 1) != 0 ? unit : -unit);
    }
  }
  if (sum.count > kMostCount) {
    for (double& lane : sum.values.lanes) lane *= std::sqrt(kMostCount / sum.count);
    sum.count = kMostCount;
  }
  sum.values.tolerance = std::sqrt(sum.count);
  return sum;
}

// Merges claims into one. Fingerprints on a GPU start their copy to the host at once, so that a
// chain of merges does not keep them all alive.
ClaimsPtr sum_of(c10::ArrayRef<ClaimsPtr> leaves, MeshDims dims) {
  Claim sum =
      added_up(std::views::transform(leaves, [](auto& leaf) -> auto& { return *leaf->claim; }));
  std::vector<LatePtr> sources;
  std::vector<Claim> outlines;
  for (const ClaimsPtr& leaf : leaves) {
    if (leaf->claim->late)
      sources.push_back(std::exchange(outlines.emplace_back(*leaf->claim).late, {}));
  }
  if (sources.empty()) return claimed(std::move(sum), dims);
  if (!is_capturing(sources[0]->device())) {
    LateValues::fetch(sources);
    for (const LatePtr& source : sources) source->if_arrived();
  }
  sum.late = std::make_shared<LateValues>(std::move(sources), [outlines](auto arrived) mutable {
    std::ranges::transform(outlines, arrived, outlines.begin(), with_values);
    const Claim total = added_up(outlines);
    return LateValues::Values{total.values, total.count};
  });
  return claimed(std::move(sum), dims);
}

// Merges all but the newest claims. Assignments are merged separately, since a rank may make those
// alone.
std::vector<ClaimsPtr> summed_but(const ClaimsPtr& claims, size_t kept) {
  std::map<std::pair<MeshDims, bool>, std::vector<ClaimsPtr>> kinds;
  for (const ClaimsPtr& leaf : leaves_of(claims)) {
    if (leaf->claim->kind != Claim::kReplica) {
      kinds[{open_of(leaf), leaf->claim->is_assignment}].push_back(leaf);
    }
  }
  std::vector<ClaimsPtr> result;
  for (const auto& [kind, leaves] : kinds) {
    const size_t older = leaves.size() - std::min(leaves.size(), kept);
    if (older > 0) result.push_back(sum_of({leaves.data(), older}, kind.first));
    result.insert(result.end(), leaves.begin() + static_cast<int64_t>(older), leaves.end());
  }
  return result;
}

}  // namespace

MeshDims MeshGroups::dims_of(const Group& group) const {
  for (size_t m = 0; m < groups.size(); ++m) {
    if (groups[m] == &group) return dims & (MeshDims{1} << m);
  }
  return everyone == &group ? dims : 0;
}

Claim with_values(Claim claim, const LateValues::Values& values) {
  const double tolerance = claim.kind == Claim::kEarlier ? 0 : claim.values.tolerance;
  claim.values = values.fingerprint;
  claim.values.tolerance = std::max(claim.values.tolerance, tolerance);  // which autocast widens
  claim.count = values.count;
  claim.late = nullptr;
  return claim;
}

const std::string* interned(const std::string& text) {
  static auto* const all = new std::set<std::string>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  return &*all->insert(text).first;
}

ClaimsPtr claimed(Claim claim, MeshDims dims) {
  if (dims == 0) return nullptr;
  auto node = std::make_shared<Claims>();
  node->open.store(dims, std::memory_order_relaxed);
  node->claim = std::move(claim);
  return node;
}

ClaimsPtr joined(c10::ArrayRef<ClaimsPtr> parts) {
  const auto is_open = [](const ClaimsPtr& part) { return open_of(part) != 0; };
  const auto* first = std::ranges::find_if(parts, is_open);
  if (first == parts.end()) return nullptr;
  const auto is_another = [&](const ClaimsPtr& part) { return is_open(part) && part != *first; };
  if (std::ranges::none_of(parts, is_another)) return *first;
  auto node = std::make_shared<Claims>();
  MeshDims open = 0;
  for (const ClaimsPtr& part : parts) {
    if (!is_open(part)) continue;
    open |= open_of(part);
    node->depth = std::max(node->depth, part->depth + 1);
    node->parts.push_back(part);
  }
  node->open.store(open, std::memory_order_relaxed);
  return node->depth < kMostDepth ? node : joined(summed_but(node, kKept));
}

ClaimsPtr restricted(const ClaimsPtr& claims, MeshDims dims) {
  if ((open_of(claims) & ~dims) == 0) return claims;
  std::vector<ClaimsPtr> leaves = leaves_of(claims, dims);
  for (ClaimsPtr& leaf : leaves) {
    if ((open_of(leaf) & ~dims) != 0) leaf = claimed(*leaf->claim, open_of(leaf) & dims);
  }
  return joined(leaves);
}

std::vector<ClaimsPtr> summaries_of(const ClaimsPtr& claims) {
  std::vector<ClaimsPtr> sums;
  for (const ClaimsPtr& sum : summed_but(claims, 0)) {
    sums.push_back(sum);
    if (const LatePtr& late = sum->claim->late) {
      LateValues::fetch(late);
      sums.push_back(claimed(with_values(*sum->claim, late->await(check_interrupt)), open_of(sum)));
    }
  }
  return sums;
}

MeshDims open_values(const ClaimsPtr& claims, MeshDims dims) {
  MeshDims found = 0;
  for (const ClaimsPtr& leaf : leaves_of(claims, dims)) {
    if (leaf->claim->is_of_values) found |= open_of(leaf);
  }
  return found & dims;
}

void Lineage::add(const Lineage& other) {
  claims = joined({claims, other.claims});
  spanned |= other.spanned;
  data_parallel |= other.data_parallel;
}

MeshDims Origin::shared_dims() const {
  return (lineage.spanned != 0 ? lineage.spanned : mesh->dims) & mesh->dims &
         ~lineage.data_parallel;
}

void OpenClaims::add(const Group& group, const Origin& origin, MeshDims dims) {
  if (!origin.mesh) return;
  const MeshDims spanned = origin.mesh->dims_of(group);
  dims &= spanned;
  if ((open_of(origin.lineage.claims) & dims) == 0) return;
  const bool is_one_line = std::has_single_bit(spanned);
  if (!is_one_line) lines_ = origin.mesh->lines;
  add_open(origin.lineage.claims, dims, is_one_line);
}

void OpenClaims::add(const ClaimsPtr& claims) { add_open(claims, kAllDims, false); }

void OpenClaims::add_open(const ClaimsPtr& root, MeshDims dims, bool is_one_line) {
  roots_.push_back(root);
  for_each_open(root, dims, [&](const ClaimsPtr& node) {
    visited_.emplace_back(node.get(), dims);
    if (!node->claim) return;
    const Claim& claim = *node->claim;
    entries_.push_back({&claim, is_one_line ? 1 : open_of(node) & dims});
    digest_ = checksum(&claim.values, sizeof(claim.values), mixed(digest_, claim.key));
    if (claim.late) late_.push_back(claim.late);
  });
}

OpenClaims OpenClaims::as_arrived(c10::function_ref<void()> check) const {
  OpenClaims arrived;
  arrived.lines_ = lines_;
  for (const auto& [claim, dims] : entries_) {
    if (claim->late) arrived.add(claimed(with_values(*claim, claim->late->await(check)), dims));
  }
  return arrived;
}

void OpenClaims::close() const {
  for (const auto& [node, dims] : visited_) node->open.fetch_and(~dims, std::memory_order_relaxed);
}

}  // namespace anyshard
