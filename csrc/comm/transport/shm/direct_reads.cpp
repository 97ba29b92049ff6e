#include "comm/transport/shm/direct_reads.h"

#include "comm/transport/shm/slot.h"
#include "kernels/cpu/copy_cpu.h"

namespace anyshard::shm {
namespace {

// Readers of one process contend for its page tables, so large groups use the board.
constexpr int64_t kMostDirectRanks = 8;
constexpr int64_t kAllDone = INT64_MAX;

}  // namespace

void DirectReads::vote(bool yes) {
  store(board_.open() + kOfferAt, static_cast<int64_t>(yes));
  board_.post();
}

bool DirectReads::all_voted_yes() {
  bool yes = true;
  for (int64_t peer = 0; peer < ranks_; ++peer) {
    board_.await(peer);
    yes = yes && load<int64_t>(board_.slot(peer) + kOfferAt) != 0;
  }
  return yes;
}

void DirectReads::introduce() {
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
  allowed_ = all_voted_yes();
}

bool DirectReads::offer(std::byte* slot, const Send& send) const {
  for (int64_t to = 0; to < std::ssize(send.pieces); ++to) {
    if (send.to == Send::kEach && to == rank_) continue;
    const Region& piece = send.pieces[to];
    if (!piece.blocks.contiguous()) return false;
    store(slot + address_at(lane_of(send, rank_, to), ranks_),
          reinterpret_cast<uint64_t>(piece.data) + piece.blocks.first.offset);
  }
  return true;
}

std::optional<int64_t> DirectReads::deliver(const Send& send, const Receive& receive) {
  const int64_t done = receive.kernel != nullptr ? reduce(send, receive) : copy(send, receive);
  // A sender keeps its piece alive until all ranks have voted on whether their reads worked. One
  // that left early has reported a fault first, which makes the vote throw, so freed memory is
  // never used as data.
  vote(done == kAllDone);
  if (receive.kernel == nullptr) chunks_.copy_own(send, receive, 0, send.piece(rank_).size());
  if (all_voted_yes()) return std::nullopt;
  allowed_ = false;
  return done;
}

bool DirectReads::read(int64_t peer, const Send& send, int64_t begin, std::byte* to,
                       int64_t bytes) const {
  const std::byte* address = board_.slot(peer) + address_at(lane_of(send, peer, rank_), ranks_);
  return peers_.read(peer, load<uint64_t>(address) + begin, to, bytes);
}

int64_t DirectReads::copy(const Send& send, const Receive& receive) {
  const int64_t lane = lane_bytes(send, ranks_);
  for (int64_t turn = 1; turn < ranks_; ++turn) {
    const int64_t peer = (rank_ + turn) % ranks_;
    const Region& to = receive.piece(peer);
    if (to.blocks.contiguous()) {
      if (to.size() > 0 && !read(peer, send, 0, to.data + to.blocks.first.offset, to.size()))
        return 0;
      continue;
    }
    std::byte* buffer = chunks_.scratch(send, 0);
    for (int64_t begin = 0; begin < to.size(); begin += lane) {
      if (!read(peer, send, begin, buffer, chunk_of(to, begin, lane))) return 0;
      cpu::unpack(to.data, to.blocks, begin, buffer, chunk_of(to, begin, lane));
    }
  }
  return kAllDone;
}

int64_t DirectReads::reduce(const Send& send, const Receive& receive) {
  const Region& to = receive.piece(rank_);
  const int64_t lane = lane_bytes(send, ranks_);
  for (int64_t begin = 0; begin < to.size(); begin += lane) {
    for (int64_t peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_) continue;
      std::byte* buffer = chunks_.scratch(send, peer);
      chunks_.set_source(peer, buffer);
      if (!read(peer, send, begin, buffer, chunk_of(to, begin, lane))) return begin;
    }
    chunks_.reduce(send, receive, begin);
  }
  return kAllDone;
}

}  // namespace anyshard::shm
