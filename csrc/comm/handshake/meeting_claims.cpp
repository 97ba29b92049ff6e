// A header has only a digest of its call's claims. Where the ranks' digests differ, they exchange
// the claims themselves, and either find that the difference is rounding or name the first that
// is false. All ranks see the same records, and so reach one verdict.
#include <ATen/EmptyTensor.h>

#include <cmath>
#include <deque>
#include <map>

#include "comm/device/movement.h"
#include "comm/faults.h"
#include "comm/handshake/agreement.h"
#include "comm/handshake/claims.h"
#include "comm/handshake/meeting.h"
#include "kernels/copy.h"
#include "layout/errors.h"
#include "layout/wording.h"

namespace anyshard {
namespace {

// Replicas of a parameter drift apart if each rank rounds its updates differently. They pass the
// check however far they have drifted, as long as each step adds no more than this share of the
// tolerance.
constexpr double kMostDrift = 1.0 / 16;
constexpr size_t kMostAccepted = size_t{1} << 16;

// A claim as it is sent. It has no padding and no bool, so it can be copied from a peer's bytes
// without undefined behaviour.
struct ClaimRecord {
  uint64_t key;
  Fingerprint values;
  Fingerprint::Lanes change;  // since it last passed
  MeshDims dims;
  uint8_t kind, has_change, is_handed_out, may_be_alone;
};

struct RankClaims {
  Sizes lines;
  std::span<const ClaimRecord> records;
};

// A claim that `rank` has, and that `other` lacks or has with other values.
struct FalseClaim {
  int64_t rank, other;
  const ClaimRecord* own;
  const ClaimRecord* theirs;
};

bool records_agree(const ClaimRecord& a, const ClaimRecord& b) {
  if (a.kind == Claim::kReplica && a.is_handed_out == 0 && b.is_handed_out == 0) return true;
  const double tolerance = std::max(a.values.tolerance, b.values.tolerance);
  if (a.values.exact != b.values.exact) return false;
  return distance(a.values.lanes, b.values.lanes) <= tolerance ||
         (a.has_change != 0 && b.has_change != 0 &&
          distance(a.change, b.change) <= tolerance * kMostDrift);
}

// Compares two ranks' claims. Those with the same key are paired in the order that they were made.
std::optional<FalseClaim> between(const std::vector<RankClaims>& all, int64_t first, int64_t second,
                                  MeshDims dim) {
  std::map<uint64_t, std::deque<const ClaimRecord*>> unpaired;
  for (const ClaimRecord& each : all[second].records) {
    if ((each.dims & dim) != 0) unpaired[each.key].push_back(&each);
  }
  const auto is_needed = [](const ClaimRecord& each) {
    return each.may_be_alone == 0 && each.kind != Claim::kReplica;
  };
  for (const ClaimRecord& each : all[first].records) {
    if ((each.dims & dim) == 0) continue;
    auto& others = unpaired[each.key];
    if (others.empty()) {
      if (is_needed(each)) return FalseClaim{first, second, &each, nullptr};
      continue;
    }
    if (!records_agree(each, *others.front())) {
      return FalseClaim{first, second, &each, others.front()};
    }
    others.pop_front();
  }
  for (const ClaimRecord& each : all[second].records) {
    const auto& left = unpaired[each.key];
    if (!left.empty() && &each >= left.front() && (each.dims & dim) != 0 && is_needed(each)) {
      return FalseClaim{second, first, &each, nullptr};
    }
  }
  return std::nullopt;
}

// Along each mesh dimension, compares each rank with the first rank of its group along that
// dimension.
std::optional<FalseClaim> first_false_claim(const std::vector<RankClaims>& all) {
  size_t dims = 1;
  for (const RankClaims& each : all) dims = std::max(dims, each.lines.size());
  for (size_t m = 0; m < dims; ++m) {
    std::map<int64_t, int64_t> first_of_line;
    for (int64_t rank = 0; rank < std::ssize(all); ++rank) {
      const int64_t line = m < all[rank].lines.size() ? all[rank].lines[m] : 0;
      const int64_t first = first_of_line.try_emplace(line, rank).first->second;
      if (first == rank) continue;
      if (auto found = between(all, first, rank, MeshDims{1} << m)) return found;
    }
  }
  return std::nullopt;
}

std::string difference_text(const FalseClaim& found) {
  if (found.theirs == nullptr) {
    return text("was made on rank ", found.rank, ", but not on rank ", found.other);
  }
  std::string ranks = text("differs between ranks ", found.rank, " and ", found.other);
  const Fingerprint::Lanes& a = found.own->values.lanes;
  const Fingerprint::Lanes& b = found.theirs->values.lanes;
  const bool has_numbers = found.own->kind == Claim::kNumbers || found.own->kind == Claim::kWrite;
  for (size_t i = has_numbers ? 0 : a.size() - 1; i < a.size(); ++i) {
    if (found.own->kind != Claim::kEarlier &&
        found.own->values.exact == found.theirs->values.exact &&
        std::abs(a[i] - b[i]) > found.own->values.tolerance) {
      return text(ranks, has_numbers ? ": its number has a size of " : ": its norm is ",
                  std::exp(a[i]), " against ", std::exp(b[i]));
    }
  }
  return ranks;
}

at::Tensor records_of(const OpenClaims& claims, const Group& group) {
  const auto bytes = static_cast<int64_t>(claims.entries().size() * sizeof(ClaimRecord));
  at::Tensor records = at::detail::empty_cpu({bytes}, at::kByte);
  auto* record = static_cast<ClaimRecord*>(records.mutable_data_ptr());
  for (const auto& [claim, dims] : claims.entries()) {
    *record = {.key = claim->key,
               .values = claim->values,
               .dims = dims,
               .kind = claim->kind,
               .is_handed_out = claim->is_handed_out,
               .may_be_alone = claim->may_be_alone};
    const auto& accepted = group.accepted_parameters;
    if (const auto before = accepted.find(claim->subject); before != accepted.end()) {
      record->has_change = 1;
      std::ranges::transform(claim->values.lanes, before->second, record->change.begin(),
                             std::minus());
    }
    ++record;
  }
  return records;
}

void accept_parameters(const OpenClaims& claims, Group& group) {
  if (group.accepted_parameters.size() > kMostAccepted) group.accepted_parameters.clear();
  for (const auto& [claim, dims] : claims.entries()) {
    if (claim->subject != 0) group.accepted_parameters[claim->subject] = claim->values.lanes;
  }
}

}  // namespace

bool Meeting::compare_claims(const Send& send) {
  static const OpenClaims none;
  const OpenClaims& own = call_.claims ? *call_.claims : none;
  Transport& transport = group_.transport();
  stage_ = Stage::Moving;

  // The header carries the number of claims, the number of those that are still on a GPU, and this
  // rank's groups along each mesh dimension.
  const at::Tensor own_records = records_of(own, group_);
  Sizes greeting{std::ssize(own.entries()), std::ssize(own.late())};
  bool has_late = false;
  greeting.insert(greeting.end(), own.lines().begin(), own.lines().end());
  const Region piece = region_of(own_records);
  const Send to_all{Send::kAll, {&piece, 1}};
  transport.greet(std::as_bytes(std::span(greeting)), to_all);
  std::vector<RankClaims> all(ranks());
  Sizes lengths;
  for (int64_t peer = 0; peer < ranks(); ++peer) {
    const auto bytes =
        peer == rank() ? std::as_bytes(std::span(greeting)) : transport.header_of(peer);
    Sizes words(bytes.size() / sizeof(int64_t));
    constexpr size_t kMostWords = 2 + (8 * sizeof(MeshDims));
    if (!words.empty()) std::memcpy(words.data(), bytes.data(), words.size() * sizeof(int64_t));
    if (words.size() < 2 || words.size() > kMostWords || words[0] < 0 || words[0] > INT32_MAX) {
      throw corrupt_header(peer);
    }
    all[peer].lines.assign(words.begin() + 2, words.end());
    has_late = has_late || words[1] != 0;
    lengths.push_back(words[0] * static_cast<int64_t>(sizeof(ClaimRecord)));
  }
  const at::Tensor records = at::detail::empty_cpu({sum(lengths)}, at::kByte);
  const std::vector<Region> pieces = consecutive(records, lengths);
  transport.deliver(to_all, {pieces});
  const auto* next = static_cast<const ClaimRecord*>(records.const_data_ptr());
  for (int64_t peer = 0; peer < ranks(); ++peer) {
    all[peer].records = {next, lengths[peer] / sizeof(ClaimRecord)};
    next += all[peer].records.size();
  }

  const std::optional<FalseClaim> found = first_false_claim(all);
  if (!found) {
    accept_parameters(own, group_);
    exchange_in_full(send);  // the payload follows its own greeting
    return has_late;
  }
  // The rank that has the claim tells the others what it is.
  std::string subject;
  if (found->rank == rank()) {
    subject = subject_text(*own.entries()[found->own - all[rank()].records.data()].claim);
    subject.resize(std::min<size_t>(subject.size(), Header::kMostNote));
  }
  transport.greet(std::as_bytes(std::span(subject)), {});
  if (found->rank != rank()) {
    const auto bytes = transport.header_of(found->rank);
    subject.assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  stage_ = Stage::Comparing;
  const auto kind = static_cast<Claim::Kind>(found->own->kind);
  const bool was_skipped = found->theirs == nullptr && kind != Claim::kGradient;
  throw MismatchError(text(subject, " ", difference_text(*found), ". ",
                           advice_for(was_skipped ? Claim::kWrite : kind)));
}

}  // namespace anyshard
