#include "comm/shm/shm_transport.h"

#include <bit>
#include <cstring>
#include <utility>

#include "comm/header.h"
#include "kernels/cpu/copy_cpu.h"
#include "layout/errors.h"

namespace anyshard::shm {
namespace {

// A slot is the board's word, the header's length, the sender's offer, the header, and from the
// next cache line the payload: one lane for all ranks, or one for each other rank. It ends with the
// address of each lane's piece, and the times of the last call.
constexpr int64_t kHeaderBytesAt = Board::kReserved;
constexpr int64_t kOfferAt = 8;
constexpr int64_t kHeaderAt = 16;
constexpr int64_t kAddressBytes = 128;
constexpr int64_t kChunk = int64_t{128} << 10;
constexpr int64_t kLeastLane = 4096;

// An offer is the sender's largest piece and two bits: its pieces may be read directly, and it
// wants them to be, so it has posted no payload.
constexpr int64_t kMayRead = 1;
constexpr int64_t kHeldBack = 2;
constexpr int kOfferBits = 2;

// Below these sizes a system call costs more than a copy, and above them the board wins by
// streaming. Readers of one process contend for its page tables, so large groups do not.
constexpr int64_t kLeastDirect = int64_t{64} << 10;
constexpr int64_t kMostDirect = cpu::kStreamFrom - 1;
constexpr int64_t kMostDirectRanks = 8;
constexpr int64_t kAllDone = INT64_MAX;

template <class T>
T load(const std::byte* from) {
  T value{};
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
void store(std::byte* to, const T& value) {
  std::memcpy(to, &value, sizeof(T));
}

int64_t round_up(int64_t bytes, int64_t unit) { return ceil_div(bytes, unit) * unit; }
int64_t payload_at(int64_t header_bytes) { return round_up(kHeaderAt + header_bytes, 64); }
int64_t payload_bytes(int64_t ranks) { return std::max(kChunk, (ranks - 1) * kLeastLane); }

int64_t slot_bytes(int64_t ranks) {
  return round_up(payload_at(Header::capacity(ranks)) + payload_bytes(ranks), 128) + kAddressBytes;
}

int64_t lane_of(const Send& send, int64_t from, int64_t to) {
  return send.to == Send::kAll ? 0 : to - static_cast<int64_t>(to > from);
}

int64_t address_at(int64_t lane, int64_t ranks) {
  return slot_bytes(ranks) - kAddressBytes + (8 * lane);
}

int64_t times_at(int64_t ranks) { return slot_bytes(ranks) - 8; }

// One for each kind of call and power of two.
size_t choice_for(const Send& send, int64_t bytes) {
  static_assert(kMostDirect < kLeastDirect << 7);
  const auto size =
      static_cast<size_t>(std::bit_width(static_cast<uint64_t>(bytes / kLeastDirect)));
  return (size * 4) + (send.to == Send::kAll ? 0 : 2) + (send.reduced ? 1 : 0);
}

template <class Work>
float seconds_of(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<float>(std::chrono::steady_clock::now() - start).count();
}

int64_t chunk_of(const Region& region, int64_t begin, int64_t lane) {
  return std::clamp<int64_t>(region.size() - begin, 0, lane);
}

}  // namespace

int64_t ShmTransport::bytes_needed(int64_t ranks) {
  return Board::bytes_needed(ranks, slot_bytes(ranks));
}

ShmTransport::ShmTransport(std::byte* memory, int64_t rank, int64_t ranks,
                           std::function<bool(int64_t)> is_alive, Patience patience)
    : rank_(rank),
      ranks_(ranks),
      board_(memory, rank, ranks, slot_bytes(ranks), std::move(is_alive), std::move(patience)),
      peers_(ranks),
      header_bytes_(ranks),
      sources_(ranks) {}

int64_t ShmTransport::lane_bytes(const Send& send) const {
  const int64_t lanes = send.to == Send::kAll ? 1 : ranks_ - 1;
  return payload_bytes(ranks_) / lanes / 64 * 64;
}

const std::byte* ShmTransport::lane_from(int64_t peer, const Send& send, bool first) const {
  return board_.slot(peer) + payload_at(first ? header_bytes_[peer] : 0) +
         (lane_of(send, peer, rank_) * lane_bytes(send));
}

std::byte* ShmTransport::scratch(const Send& send, int64_t rank) {
  const auto bytes = static_cast<size_t>((ranks_ * lane_bytes(send)) + 64);
  if (scratch_.size() < bytes) scratch_.resize(bytes);
  return scratch_.data() + (-reinterpret_cast<uintptr_t>(scratch_.data()) % 64) +
         (rank * lane_bytes(send));
}

void ShmTransport::vote(bool yes) {
  store(board_.open() + kOfferAt, static_cast<int64_t>(yes));
  board_.post();
}

bool ShmTransport::all_voted_yes() {
  bool yes = true;
  for (int64_t peer = 0; peer < ranks_; ++peer) {
    board_.await(peer);
    yes = yes && load<int64_t>(board_.slot(peer) + kOfferAt) != 0;
  }
  return yes;
}

void ShmTransport::introduce() {
  introduced_ = true;
  if (ranks_ > kMostDirectRanks) return;
  store(board_.open() + kHeaderAt, peers_.card());
  board_.post();
  bool met = true;
  for (int64_t peer = 0; peer < ranks_; ++peer) {
    if (peer == rank_) continue;
    board_.await(peer);
    met = met && peers_.meet(peer, load<PeerMemory::Card>(board_.slot(peer) + kHeaderAt));
  }
  vote(met);
  reads_directly_ = all_voted_yes();
}

void ShmTransport::pack_chunk(std::byte* payload, const Send& send, int64_t begin) const {
  const int64_t lane = lane_bytes(send);
  for (int64_t to = 0; to < std::ssize(send.pieces); ++to) {
    if (send.to == Send::kEach && to == rank_) continue;
    const Region& piece = send.pieces[to];
    cpu::pack(payload + (lane_of(send, rank_, to) * lane), piece.data, piece.blocks, begin,
              chunk_of(piece, begin, lane));
  }
}

// Only the longest piece decides, and a rank does not know it yet. It is likely to be as last time.
bool ShmTransport::wants_direct(const Send& send) {
  if (!all_offer_ || longest_ < kLeastDirect) return false;
  const size_t own = choice_for(send, longest_);
  return choices_[std::exchange(own_choice_, own) == own ? choice_ : own].direct();
}

void ShmTransport::learn_from_last_call() {
  Times slowest{};
  for (int64_t peer = 0; peer < ranks_; ++peer) {
    const auto times = load<Times>(board_.slot(peer) + times_at(ranks_));
    slowest = {std::max(slowest[0], times[0]), std::max(slowest[1], times[1])};
  }
  choices_[choice_].record(timed_direct_, slowest[0] + slowest[1]);
}

void ShmTransport::greet(std::span<const std::byte> header, const Send& send) {
  if (!introduced_) introduce();
  std::byte* slot = board_.open();
  if (timed_) store(slot + times_at(ranks_), times_);
  longest_ = send.largest(rank_);
  all_offer_ = reads_directly_ && !send.overwritten && longest_ <= kMostDirect;
  for (int64_t to = 0; all_offer_ && to < std::ssize(send.pieces); ++to) {
    if (send.to == Send::kEach && to == rank_) continue;
    const Region& piece = send.pieces[to];
    all_offer_ = piece.blocks.contiguous();
    store(slot + address_at(lane_of(send, rank_, to), ranks_),
          reinterpret_cast<uint64_t>(piece.data) + piece.blocks.first.offset);
  }
  any_holds_back_ = wants_direct(send);
  const auto pack = [&] { pack_chunk(slot + payload_at(std::ssize(header)), send, 0); };
  times_ = {};
  if (longest_ < kLeastDirect) {
    pack();
  } else if (!any_holds_back_) {
    times_[0] = seconds_of(pack);
  }
  // The first line is written last and at once, because the peers are spinning on it.
  int64_t greatest =
      (longest_ << kOfferBits) | (all_offer_ ? kMayRead : 0) | (any_holds_back_ ? kHeldBack : 0);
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
      throw PeerError(text("rank ", peer, " sent a corrupt header"));
    }
    greatest = std::max(greatest, offer);
    all_offer_ = all_offer_ && (offer & kMayRead) != 0;
    any_holds_back_ = any_holds_back_ || (offer & kHeldBack) != 0;
  }
  longest_ = greatest >> kOfferBits;
  direct_ = all_offer_ && (greatest & kHeldBack) != 0;
  if (std::exchange(timed_, false)) learn_from_last_call();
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
  if (!all_offer_ || longest_ < kLeastDirect || longest_ > kMostDirect) {
    move(send, receive);
    return;
  }
  times_[1] = seconds_of([&] { move(send, receive); });
  for (float& time : times_) time /= static_cast<float>(longest_);
  choice_ = choice_for(send, longest_);
  timed_ = true;
  timed_direct_ = direct_;
}

void ShmTransport::move(const Send& send, const Receive& receive) {
  int64_t done = 0;
  if (direct_) {
    done =
        receive.kernel != nullptr ? reduce_directly(send, receive) : copy_directly(send, receive);
    // A sender stays until all have voted. One that left early has reported a fault before freeing
    // its piece, and the vote throws that, so what was read then is never used.
    vote(done == kAllDone);
    if (receive.kernel == nullptr) copy_own(send, receive, 0, send.piece(rank_).size());
    if (all_voted_yes()) return;
    reads_directly_ = false;
  }
  deliver_by_board(send, receive, done);
}

void ShmTransport::copy_own(const Send& send, const Receive& receive, int64_t begin,
                            int64_t most) const {
  const Region& own = send.piece(rank_);
  const Region& kept = receive.piece(rank_);
  cpu::copy(kept.data, kept.blocks, own.data, own.blocks, begin, chunk_of(own, begin, most));
}

// A reduction may be in place, so the bytes that are `reduced` already must not be again.
void ShmTransport::deliver_by_board(const Send& send, const Receive& receive, int64_t reduced) {
  const int64_t lane = lane_bytes(send);
  const bool copies = receive.kernel == nullptr;
  int64_t begin = 0;
  do {
    const bool with_greeting = begin == 0 && !any_holds_back_;
    if (!with_greeting) {
      pack_chunk(board_.open() + payload_at(0), send, begin);
      board_.post();
    }
    // This rank's own chunk goes first: it is still in the cache, and the peers get time to post.
    if (copies) copy_own(send, receive, begin, lane);
    for (int64_t peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_) continue;
      board_.await(peer);
      sources_[peer] = lane_from(peer, send, with_greeting);
      const Region& to = receive.piece(peer);
      if (copies) cpu::unpack(to.data, to.blocks, begin, sources_[peer], chunk_of(to, begin, lane));
    }
    if (!copies && begin >= reduced) reduce_chunk(send, receive, begin);
    begin += lane;
  } while (begin < longest_);
  // What this rank keeps can be longer than anything that is sent.
  if (copies) copy_own(send, receive, begin, INT64_MAX);
}

// The other ranks' chunks are in `sources_`.
void ShmTransport::reduce_chunk(const Send& send, const Receive& receive, int64_t begin) {
  const Region& own = send.piece(rank_);
  const Region& to = receive.piece(rank_);
  const int64_t bytes = chunk_of(to, begin, lane_bytes(send));
  if (bytes == 0) return;
  if (own.blocks.contiguous()) {
    sources_[rank_] = own.data + own.blocks.first.offset + begin;
  } else {
    cpu::pack(scratch(send, rank_), own.data, own.blocks, begin, bytes);
    sources_[rank_] = scratch(send, rank_);
  }
  receive.kernel(to.data + to.blocks.first.offset + begin, sources_.data(), ranks_, bytes);
}

bool ShmTransport::read(int64_t peer, const Send& send, int64_t begin, std::byte* to,
                        int64_t bytes) const {
  const std::byte* address = board_.slot(peer) + address_at(lane_of(send, peer, rank_), ranks_);
  return peers_.read(peer, load<uint64_t>(address) + begin, to, bytes);
}

int64_t ShmTransport::copy_directly(const Send& send, const Receive& receive) {
  const int64_t lane = lane_bytes(send);
  for (int64_t turn = 1; turn < ranks_; ++turn) {
    const int64_t peer = (rank_ + turn) % ranks_;
    const Region& to = receive.piece(peer);
    if (to.blocks.contiguous()) {
      if (to.size() > 0 && !read(peer, send, 0, to.data + to.blocks.first.offset, to.size()))
        return 0;
      continue;
    }
    for (int64_t begin = 0; begin < to.size(); begin += lane) {
      if (!read(peer, send, begin, scratch(send, 0), chunk_of(to, begin, lane))) return 0;
      cpu::unpack(to.data, to.blocks, begin, scratch(send, 0), chunk_of(to, begin, lane));
    }
  }
  return kAllDone;
}

int64_t ShmTransport::reduce_directly(const Send& send, const Receive& receive) {
  const Region& to = receive.piece(rank_);
  const int64_t lane = lane_bytes(send);
  for (int64_t begin = 0; begin < to.size(); begin += lane) {
    for (int64_t peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_) continue;
      sources_[peer] = scratch(send, peer);
      if (!read(peer, send, begin, scratch(send, peer), chunk_of(to, begin, lane))) return begin;
    }
    reduce_chunk(send, receive, begin);
  }
  return kAllDone;
}

}  // namespace anyshard::shm
