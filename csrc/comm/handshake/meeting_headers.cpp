// How a Meeting's headers travel: in full on one host, and as digests between hosts.
#include "comm/faults.h"
#include "comm/handshake/header_digest.h"
#include "comm/handshake/meeting.h"
#include "kernels/copy.h"
#include "layout/errors.h"

namespace anyshard {

void Meeting::exchange_headers(const Send& send) {
  Header& own = headers_[rank()];
  const bool is_whole = own.encode(ranks(), group_.encoded_header);
  // A very long header is cut short when it is encoded. So decode this rank's own too, to compare
  // exactly what the other ranks see.
  TORCH_CHECK(is_whole ? own.is_valid() : own.decode(group_.encoded_header),
              "the tensor is too large");
  stage_ = Stage::Comparing;  // setting up the transport fails on all ranks or abandons it itself
  if (ranks() == 1) return;
  if (group_.transport().spans_hosts()) exchange_digests(send);
  if (!sends_digests_) exchange_in_full(send);
  any_ahead_ = std::ranges::any_of(headers_, [](auto& h) { return h.has(Header::kAhead); });
}

void Meeting::exchange_digests(const Send& send) {
  Transport& transport = group_.transport();
  stage_ = Stage::Moving;
  const Header& own = headers_[rank()];
  std::vector<std::byte> digested;
  encode_header_digest(own, digested);
  // With digests, an all_to_all first sends each rank only its own entry of `sizes`. The data
  // follows once all ranks have checked theirs.
  const bool counts = own.collective == Collective::AllToAll;
  const Sizes words(counts ? ranks() : 0, sizeof(int64_t));
  const at::Tensor table = counts ? at::tensor(own.sizes, at::kLong) : at::Tensor();
  const std::vector<Region> entries = consecutive(table, words);
  const Send first = counts ? Send{Send::kEach, entries} : send;
  transport.greet(digested, first);
  sends_digests_ =
      expand_digests(headers_, rank(), [&](int64_t peer) { return transport.header_of(peer); });
  if (sends_digests_ && !std::ranges::all_of(headers_, names_known_types)) {
    throw corrupt_header();
  }
  if (sends_digests_ && counts) {
    const at::Tensor column = at::empty_like(table);
    const std::vector<Region> into = consecutive(column, words);
    transport.deliver(first, {into});
    const auto* sizes = column.const_data_ptr<int64_t>();
    sizes_sent_here_.assign(sizes, sizes + ranks());
  }
  stage_ = Stage::Comparing;
}

void Meeting::exchange_in_full(const Send& send) {
  Transport& transport = group_.transport();
  stage_ = Stage::Moving;
  transport.greet(group_.encoded_header, send);
  for (int64_t peer = 0; peer < ranks(); ++peer) {
    if (peer != rank()) read_header(headers_[peer], transport.header_of(peer), peer);
  }
  stage_ = Stage::Comparing;
}

Send Meeting::on_transport(const Send& send) const {
  return by_backend_ ? Send{send.to, {}} : send;
}

void Meeting::hear_in_full(const Send& send) {
  if (!std::exchange(sends_digests_, false)) return;
  sizes_sent_here_.clear();
  exchange_in_full(on_transport(send));
}

void Meeting::pool_verdicts(const Send& send, c10::function_ref<void()> check) {
  std::vector<std::byte> objection;
  try {
    check();
  } catch (const std::exception&) {
    objection.resize(1);
  }
  Transport& transport = group_.transport();
  stage_ = Stage::Moving;
  transport.greet(objection, on_transport(send));
  bool objected = !objection.empty();
  for (int64_t peer = 0; peer < ranks(); ++peer) {
    objected = objected || (peer != rank() && !transport.header_of(peer).empty());
  }
  stage_ = Stage::Comparing;
  if (objected) hear_in_full(send);
}

}  // namespace anyshard
