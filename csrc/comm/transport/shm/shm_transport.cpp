#include "comm/transport/shm/shm_transport.h"

#include "comm/faults.h"
#include "comm/transport/shm/slot.h"
#include "comm/transport/shm/waiting.h"
#include "kernels/cpu/copy_cpu.h"
#include "layout/errors.h"

namespace anyshard::shm {
namespace {

// Each rank posts an offer with its header: the size of its largest piece, the route that it
// wishes, and two bits. One says that its pieces can be read from its memory. The other says that
// it expects them to be, and so has put no payload in its slot.
constexpr int64_t kMayRead = 1;
constexpr int64_t kHeldBack = 2;
constexpr int kRouteAt = 2;
constexpr int kOfferBits = 4;

// More ranks' payloads would not fit in the first cache.
constexpr int64_t kMostPrefetchingRanks = 8;

}  // namespace

int64_t ShmTransport::bytes_needed(int64_t ranks) {
  return Board::bytes_needed(ranks, slot_bytes(ranks));
}

ShmTransport::ShmTransport(std::byte* memory, int64_t rank, int64_t ranks,
                           std::function<bool(int64_t)> is_alive, Patience patience, Sizes names)
    : rank_(rank),
      ranks_(ranks),
      board_(memory, rank, ranks, slot_bytes(ranks), std::move(is_alive), std::move(patience),
             std::move(names)),
      chunks_(rank, ranks),
      direct_reads_(board_, chunks_, rank, ranks),
      timer_(ranks),
      header_bytes_(ranks) {}

void ShmTransport::greet(std::span<const std::byte> header, const Send& send) {
  if (!std::exchange(introduced_, true)) direct_reads_.introduce();
  std::byte* slot = board_.open();
  timer_.start_call(slot);
  longest_ = send.largest(rank_);
  all_offer_ = direct_reads_.allowed() && !send.overwritten && longest_ <= kMostDirect &&
               direct_reads_.offer(slot, send);
  const bool is_timed = longest_ >= kLeastTimed;
  route_ = is_timed ? timer_.preferred(send, longest_) : Route::Cached;
  any_holds_back_ = all_offer_ && route_ == Route::Direct;
  const auto pack = [&] {
    chunks_.pack(slot + payload_at(std::ssize(header)), send, 0, route_ == Route::Streamed);
  };
  if (!is_timed) {
    pack();
  } else if (!any_holds_back_) {
    timer_.time_packing(pack);
  }
  // The first line is written last and at once, because the peers are spinning on it.
  int64_t greatest = (longest_ << kOfferBits) | (static_cast<int64_t>(route_) << kRouteAt) |
                     (all_offer_ ? kMayRead : 0) | (any_holds_back_ ? kHeldBack : 0);
  std::ranges::copy(header, slot + kHeaderAt);
  store(slot + kHeaderBytesAt, static_cast<uint32_t>(header.size()));
  store(slot + kOfferAt, greatest);
  board_.post();

  for (int64_t peer = 0; peer < ranks_; ++peer) {
    if (peer == rank_) continue;
    board_.await(peer);
    header_bytes_[peer] = load<uint32_t>(board_.slot(peer) + kHeaderBytesAt);
    const auto offer = load<int64_t>(board_.slot(peer) + kOfferAt);
    if (header_bytes_[peer] > Header::capacity(ranks_) || offer < 0) {
      throw corrupt_header(peer);
    }
    prefetch_payload(peer, send, offer >> kOfferBits);
    greatest = std::max(greatest, offer);
    all_offer_ = all_offer_ && (offer & kMayRead) != 0;
    any_holds_back_ = any_holds_back_ || (offer & kHeldBack) != 0;
  }
  longest_ = greatest >> kOfferBits;
  route_ = static_cast<Route>(std::min((greatest >> kRouteAt) % 4, RouteChoice::kRoutes - 1));
  timer_.learn_from_last_call(board_);
}

// Prefetches the start of a peer's payload, so that it arrives in this core's cache while the
// headers are compared.
void ShmTransport::prefetch_payload(int64_t peer, const Send& send, int64_t bytes) const {
  const std::byte* slot = board_.slot(peer);
  const int64_t start = payload_at(header_bytes_[peer]);
  for (int64_t at = 64; at < start; at += 64) __builtin_prefetch(slot + at);
  if (ranks_ > kMostPrefetchingRanks) return;
  const std::byte* lane = slot + start + (lane_of(send, peer, rank_) * lane_bytes(send, ranks_));
  for (int64_t at = 0; at < std::min(bytes, kLeastLane); at += 64) __builtin_prefetch(lane + at);
}

std::span<const std::byte> ShmTransport::header_of(int64_t rank) const {
  return {board_.slot(rank) + kHeaderAt, static_cast<size_t>(header_bytes_[rank])};
}

void ShmTransport::deliver(const Send& send, const Receive& receive) {
  for (int64_t peer = 0; peer < ranks_; ++peer) {
    if (peer != rank_ && receive.piece(peer).size() > longest_) {
      throw PeerError(text("rank ", peer, " sends less than its header says"));
    }
  }
  const auto work = [&] {
    const std::optional<int64_t> unfinished_from =
        all_offer_ && route_ == Route::Direct ? direct_reads_.deliver(send, receive) : 0;
    if (unfinished_from) deliver_by_board(send, receive, *unfinished_from);
  };
  if (longest_ >= kLeastTimed) {
    timer_.time_delivery(send, longest_, route_, work);
  } else {
    work();
    // The next call is likely to be small too, so prefetch the cache lines that it will write.
    board_.prepare_next(kLine + std::min(send.largest(rank_), kLeastLane));
  }
}

// Moves the payload through the slots. A reduction may be in place, so it must skip the first
// `reduced` bytes, which direct reads have already finished.
void ShmTransport::deliver_by_board(const Send& send, const Receive& receive, int64_t reduced) {
  const int64_t lane = lane_bytes(send, ranks_);
  const bool copies = receive.kernel == nullptr;
  int64_t begin = 0;
  do {
    const bool with_greeting = begin == 0 && !any_holds_back_;
    if (!with_greeting) {
      chunks_.pack(board_.open() + payload_at(0), send, begin, route_ == Route::Streamed);
      board_.post();
    }
    // This rank's own chunk goes first: it is still in the cache, and the peers get time to post.
    if (copies) chunks_.copy_own(send, receive, begin, lane);
    for (int64_t peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_) continue;
      board_.await(peer);
      const std::byte* chunk = board_.slot(peer) +
                               payload_at(with_greeting ? header_bytes_[peer] : 0) +
                               (lane_of(send, peer, rank_) * lane);
      const Region& to = receive.piece(peer);
      if (copies) cpu::unpack(to.data, to.blocks, begin, chunk, chunk_of(to, begin, lane));
      chunks_.set_source(peer, chunk);
    }
    if (!copies && begin >= reduced) chunks_.reduce(send, receive, begin);
    begin += lane;
  } while (begin < longest_);
  // What this rank keeps can be longer than anything that is sent.
  if (copies) chunks_.copy_own(send, receive, begin, INT64_MAX);
}

}  // namespace anyshard::shm
