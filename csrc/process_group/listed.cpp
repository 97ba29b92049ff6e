#include "process_group/listed.h"

#include "comm/collectives/collectives.h"
#include "comm/faults.h"
#include "comm/handshake/agreement.h"
#include "kernels/checksum.h"
#include "kernels/copy.h"
#include "kernels/output.h"
#include "kernels/reduce.h"
#include "layout/errors.h"
#include "layout/wording.h"

namespace anyshard::backend {
namespace {

// A sender adds this to its tally and the receiver subtracts it, so the ranks' tallies add up to
// zero where all agree. That takes one number from each rank, and not a list.
uint64_t mark_of(int64_t from, int64_t to, int64_t elements) {
  if (elements == 0) return 0;
  return mixed(mixed(mixed(mixed(0, from), to), elements), 0);
}

const std::byte* start_of(const Region& region) { return region.data + region.blocks.first.offset; }

bool overlap(const Region& a, const Region& b) {
  return a.size() > 0 && b.size() > 0 && start_of(a) < start_of(b) + b.size() &&
         start_of(b) < start_of(a) + a.size();
}

}  // namespace

void check_tensor(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.is_cpu(), "the anyshard backend takes CPU tensors, but got one on ",
                    tensor.device(),
                    R"(. Name a backend for each, as in "cpu:anyshard,cuda:nccl".)");
  TORCH_CHECK_VALUE(
      tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
      "this call takes dense tensors, not sparse, nested or quantized ones");
}

at::Tensor squeezed(const at::Tensor& tensor) {
  return std::ranges::count(tensor.sizes(), 1) > 0 ? tensor.squeeze() : tensor;
}

void Listed::run(Group& group, const char* name, const std::string& settings,
                 c10::function_ref<void(Listed&)> describe) {
  Call call{
      .collective = Collective::Listed, .caller = name, .settings = settings, .on_host = true};
  group.check_usable();
  Meeting meeting(group, call, Pace::InStep);
  Listed listed(meeting, call);
  meet(meeting, [&] {
    describe(listed);
    return Result();
  });
  for (const auto& [result, written] : listed.detours_) result.copy_(written);
}

void Listed::set_root(int64_t root) {
  check_root("the root", root, ranks());
  call_.root = root;
}

void Listed::reduce_by(Op op) {
  call_.op = op;
  kernel_ = reduce_kernel(call_.x.scalar_type(), op);
}

void Listed::take(const at::Tensor& tensor) {
  check_tensor(tensor);
  if (!call_.x.defined()) call_.x = compares_shapes_ ? squeezed(tensor) : tensor;
  if (tensor.dtype() != call_.x.dtype()) {
    throw MismatchError(text(call_.name(), " needs one dtype, but has ",
                             dtype_text(static_cast<int8_t>(call_.x.scalar_type())), " and ",
                             dtype_text(static_cast<int8_t>(tensor.scalar_type())), " on rank ",
                             rank(), "."));
  }
}

Region Listed::read(const at::Tensor& tensor) {
  take(tensor);
  return region_of(held_.emplace_back(materialized(tensor).contiguous()));
}

Region Listed::write(const at::Tensor& tensor) {
  take(tensor);
  const at::Tensor& written = held_.emplace_back(output_for(tensor));
  if (!written.is_same(tensor)) detours_.emplace_back(tensor, written);
  return region_of(written);
}

void Listed::check_count(size_t count, const char* what) const {
  TORCH_CHECK_VALUE(static_cast<int64_t>(count) == ranks(), what, " has ", count,
                    " entries, but needs one for each of the ", ranks(), " ranks");
}

Regions Listed::read(const std::vector<at::Tensor>& tensors, const char* what) {
  check_count(tensors.size(), what);
  Regions regions;
  for (const at::Tensor& tensor : tensors) regions.push_back(read(tensor));
  return regions;
}

Regions Listed::write(const std::vector<at::Tensor>& tensors, const char* what) {
  check_count(tensors.size(), what);
  Regions regions;
  for (const at::Tensor& tensor : tensors) regions.push_back(write(tensor));
  return regions;
}

Regions Listed::cut(const Region& whole, const char* what, Ints lengths) const {
  const at::Tensor& tensor = *whole.tensor;
  if (lengths.empty()) {
    if (tensor.numel() % ranks() != 0) {
      throw MismatchError(text(call_.name(), " cannot cut the ", tensor.numel(), " elements of ",
                               what, " on rank ", rank(), " into ", ranks(), " equal pieces."));
    }
    return consecutive(tensor, Sizes(ranks(), whole.size() / ranks()));
  }
  check_count(lengths.size(), "a list of split sizes");
  const int64_t rows = tensor.dim() > 0 ? tensor.size(0) : 1;
  if (std::ranges::min(lengths) < 0 || sum(lengths) != rows) {
    throw MismatchError(text(call_.name(), " got split sizes ", tuple_text(lengths), " on rank ",
                             rank(), ", but ", what, " has ", rows, " rows."));
  }
  Sizes sizes;
  for (const int64_t length : lengths) sizes.push_back(rows > 0 ? whole.size() / rows * length : 0);
  return consecutive(tensor, sizes);
}

Region Listed::nothing() const { return region_of(held_.front(), Blocks::range(0, 0)); }

Regions Listed::only(int64_t rank, const Region& region) const {
  Regions regions(ranks(), nothing());
  regions[rank] = region;
  return regions;
}

// Copies any input that the result would overwrite before it is sent. The piece that this rank
// keeps may already be in place, and needs no copy.
void Listed::separate(Send::To to, Regions& sent, const Regions& received) {
  const Region* kept = &received[kernel_ != nullptr ? 0 : rank()];
  for (int64_t i = 0; i < std::ssize(sent); ++i) {
    const bool is_kept = (to == Send::kAll || i == rank()) && start_of(sent[i]) == start_of(*kept);
    const auto clashes = [&](const Region& each) {
      return overlap(sent[i], each) && !(is_kept && &each == kept);
    };
    if (std::ranges::none_of(received, clashes)) continue;
    const Region apart =
        region_of(held_.emplace_back(new_output({sent[i].size()}, at::kByte, at::kCPU)));
    copy(apart, sent[i]);
    sent[i] = apart;
  }
}

void Listed::check_balance(const Send& send) const {
  uint64_t total = 0;
  for (const Header& header : meeting_.headers()) total += header.tally;
  if (total == 0) return;
  meeting_.hear_in_full(send);
  const auto headers = meeting_.headers();
  for (int64_t from = 0; from < ranks(); ++from) {
    for (int64_t to = 0; to < ranks(); ++to) {
      const int64_t sent = headers[from].sizes.at(to);
      const int64_t expected = headers[to].recv_sizes.at(from);
      if (sent == expected) continue;
      throw MismatchError(text(call_.name(), " needs the ranks' sizes to agree, but rank ", from,
                               " sends ", sent, " elements to rank ", to, ", which has room for ",
                               expected, "."));
    }
  }
  throw corrupt_header();
}

void Listed::move(Send::To to, Regions sent, const Regions& received) {
  separate(to, sent, received);
  const Send send{to, sent, /*reduced=*/kernel_ != nullptr};
  const Receive receive{received, kernel_, call_.op};
  const int64_t item = meeting_.input(/*reads=*/false).element_size();
  Sizes given(ranks());
  Sizes& expected = call_.recv_sizes.emplace(ranks());
  for (int64_t peer = 0; peer < ranks(); ++peer) {
    given[peer] = send.piece(peer).size() / item;
    expected[peer] = receive.piece(peer).size() / item;
    call_.tally += mark_of(rank(), peer, given[peer]) - mark_of(peer, rank(), expected[peer]);
  }
  meeting_.greet(send, given);
  if (compares_shapes_) check_same_shapes(meeting_.headers(), call_.name());
  check_balance(send);
  meeting_.deliver(send, receive);
}

}  // namespace anyshard::backend
