#include "comm/collectives/nest.h"

#include "comm/faults.h"
#include "comm/handshake/agreement.h"
#include "comm/transport/shm/slot.h"
#include "kernels/copy.h"
#include "kernels/output.h"
#include "layout/errors.h"
#include "layout/wording.h"

// A manifest is a list of records, each after its length: the skeleton, each leaf's header, and an
// empty one. In a leaf's header, `note` is its name, and `tally` the bytes of it that were packed.
namespace anyshard {
namespace {

constexpr size_t kMostSkeletonShown = 300;

struct Manifest {
  std::string skeleton;
  std::vector<Header> leaves;
  Sizes offsets;  // of the leaves' bytes, in the buffer of all ranks
};

Manifest read_manifest(const Region& packed, int64_t sender, bool has_bytes) {
  int64_t at = packed.blocks.first.offset;
  const int64_t end = at + packed.size();
  const auto take = [&](int64_t length) {
    if (length < 0 || length > end - at) {
      throw corrupt_header(sender);
    }
    return std::exchange(at, at + length);
  };
  const auto record = [&] {
    const auto length = shm::load<int64_t>(packed.data + take(8));
    return std::span(packed.data + take(length), length);
  };
  const auto skeleton = record();
  Manifest manifest{{reinterpret_cast<const char*>(skeleton.data()), skeleton.size()}};
  for (auto bytes = record(); !bytes.empty(); bytes = record()) {
    read_header(manifest.leaves.emplace_back(), bytes, sender);
  }
  for (const Header& leaf : manifest.leaves) {
    manifest.offsets.push_back(has_bytes ? take(static_cast<int64_t>(leaf.tally)) : 0);
  }
  return manifest;
}

// Throws unless all ranks' nests have the same structure, and returns the first rank's manifest. A
// rank that passed None has none, and is skipped.
const Manifest& check_same_skeleton(const std::vector<std::optional<Manifest>>& manifests,
                                    std::string_view name) {
  const Manifest& first = **std::ranges::find_if(manifests, [](auto& m) { return m.has_value(); });
  size_t same = std::string::npos;
  for (const auto& manifest : manifests) {
    if (!manifest) continue;
    if (manifest->skeleton != first.skeleton || manifest->leaves.size() != first.leaves.size()) {
      const auto differs = std::ranges::mismatch(first.skeleton, manifest->skeleton).in1;
      same = std::min<size_t>(same, differs - first.skeleton.begin());
    }
  }
  if (same == std::string::npos) return first;
  const size_t from = same - std::min(same, kMostSkeletonShown / 2);
  std::vector<std::string> shown;
  for (const auto& manifest : manifests) {
    shown.push_back(manifest ? manifest->skeleton.substr(from, kMostSkeletonShown) : "");
  }
  throw MismatchError(text(name, " needs the same keys and lengths on every rank, but has ",
                           by_rank_text(shown), ". Pass None for a tensor that a rank lacks."));
}

}  // namespace

void pack_nest(const Group& group, Call& call) {
  TORCH_CHECK_TYPE(!call.out.defined(), call.name(), " takes no `out` with a dict, list or tuple");
  const Nest& nest = *call.nest;
  const at::NoGradGuard below_autograd;
  std::vector<std::byte> manifest, encoded;
  const auto add = [&](std::span<const std::byte> record) {
    const size_t at = manifest.size();
    manifest.resize(at + 8 + record.size());
    shm::store(&manifest[at], std::ssize(record));
    std::ranges::copy(record, manifest.data() + at + 8);
  };
  add(std::as_bytes(std::span(nest.skeleton)));
  Sizes sizes{0};
  for (size_t i = 0; i < nest.leaves.size(); ++i) {
    Header header{{.collective = call.collective}};
    header.note = nest.names[i];
    if (const at::Tensor& x = nest.leaves[i]; x.defined()) {
      check_dims(x);
      header.flags = Header::kHasInput;
      if (call.grad_mode && x.requires_grad()) header.flags |= Header::kNeedsGrad;
      describe_tensor(header, x);
      header.tally = group.backend_carries(x.device()) ? 0 : x.nbytes();
    }
    sizes.push_back(static_cast<int64_t>(header.tally));
    header.encode(0, encoded);
    add(encoded);
  }
  add({});
  call.tally = sizes[0] = std::ssize(manifest);
  call.x = new_output({sum(sizes)}, at::kByte, at::kCPU);
  call.on_host = true;
  const std::vector<Region> places = consecutive(call.x, sizes);
  std::ranges::copy(manifest, places[0].data);
  for (size_t i = 0; i < nest.leaves.size(); ++i) {
    if (sizes[i + 1] > 0) copy(places[i + 1], region_of(materialized(nest.leaves[i]).contiguous()));
  }
}

Result receive_nests(Meeting& meeting, const Call& call, const Send& send) {
  // The leaves may differ in their number of dimensions, so `dim` must be the same number.
  agreed_dim(meeting.headers(), call.name(), &Header::dim, 2 * Header::kMostDims);
  check_sizes_on_all_or_none(meeting.headers(), call.name());
  meeting.check_outs([&](int64_t) -> Shape {
    throw MismatchError(text(call.name(), " takes no `out` with a dict, list or tuple"));
  });
  const bool gets_bytes = call.collective == Collective::AllGather || meeting.rank() == call.root;
  Result result{.is_packed_nest = true};
  for (const Header& header : meeting.headers()) {
    if (!header.has(Header::kNested)) {
      result.sizes.push_back(0);
    } else {
      result.sizes.push_back(gets_bytes ? product(header.shape)
                                        : static_cast<int64_t>(header.tally));
    }
  }
  result.tensor = meeting.output({sum(result.sizes)});
  const std::vector<Region> places = consecutive(result.tensor, result.sizes);
  meeting.deliver(send, {places});
  return result;
}

std::pair<std::string, std::vector<GatheredLeaf>> unpack_nests(const Group& group, const Call& call,
                                                               const Result& packed) {
  const int64_t ranks = group.size();
  const bool has_bytes = call.collective == Collective::AllGather || group.rank() == call.root;
  const std::vector<Region> places = consecutive(packed.tensor, packed.sizes);
  std::vector<std::optional<Manifest>> manifests(ranks);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    if (packed.sizes[rank] > 0) manifests[rank] = read_manifest(places[rank], rank, has_bytes);
  }
  const Manifest& first = check_same_skeleton(manifests, call.name());

  const at::NoGradGuard below_autograd;
  std::vector<GatheredLeaf> gathered(first.leaves.size());
  std::vector<Header> headers(ranks);
  for (size_t i = 0; i < gathered.size(); ++i) {
    Header nothing{{.collective = call.collective}};
    nothing.note = first.leaves[i].note;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      headers[rank] = manifests[rank] ? manifests[rank]->leaves[i] : nothing;
      headers[rank].dim = static_cast<int32_t>(call.dim);
    }
    const auto any_has = [&](Header::Flag flag) {
      return std::ranges::any_of(headers, [&](const Header& h) { return h.has(flag); });
    };
    if (!any_has(Header::kHasInput)) continue;
    const std::string name = text(call.name(), " of ", nothing.note);
    const Header& reference = check_agreement(headers, name);
    GatherPlan plan = agreed_gather(headers, reference, name, call.sizes);
    Result& result = gathered[i].result;
    result = {.dim = plan.dim, .sizes = plan.sizes, .needs_grad = any_has(Header::kNeedsGrad)};
    gathered[i].left_to_backend = group.backend_carries(agreed_device(headers));
    if (gathered[i].left_to_backend) continue;
    if (!has_bytes) plan = plan_runs(plan.shape, plan.dim, Sizes(ranks));
    result.tensor = new_output(plan.shape, static_cast<at::ScalarType>(reference.dtype), at::kCPU);
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const Region to =
          region_of(result.tensor, plan.piece(rank, ranks, result.tensor.element_size()));
      if (to.size() == 0) continue;
      if (headers[rank].tally != static_cast<uint64_t>(to.size())) {
        throw PeerError(text("rank ", rank, " did not send what its header says"));
      }
      copy(to, region_of(packed.tensor, Blocks::range(manifests[rank]->offsets[i], to.size())));
    }
  }
  return {first.skeleton, std::move(gathered)};
}

}  // namespace anyshard
