#include "comm/transport/shm/chunks.h"

#include "comm/transport/shm/slot.h"
#include "kernels/cpu/copy_cpu.h"

namespace anyshard::shm {

void Chunks::pack(std::byte* payload, const Send& send, int64_t begin, bool past_the_cache) const {
  const int64_t lane = lane_bytes(send, ranks_);
  for (int64_t to = 0; to < std::ssize(send.pieces); ++to) {
    if (send.to == Send::kEach && to == rank_) continue;
    const Region& piece = send.pieces[to];
    cpu::pack(payload + (lane_of(send, rank_, to) * lane), piece.data, piece.blocks, begin,
              chunk_of(piece, begin, lane), past_the_cache);
  }
}

void Chunks::copy_own(const Send& send, const Receive& receive, int64_t begin, int64_t most) const {
  const Region& own = send.piece(rank_);
  const Region& kept = receive.piece(rank_);
  cpu::copy(kept.data, kept.blocks, own.data, own.blocks, begin, chunk_of(own, begin, most));
}

void Chunks::reduce(const Send& send, const Receive& receive, int64_t begin) {
  const Region& own = send.piece(rank_);
  const Region& to = receive.piece(rank_);
  const int64_t bytes = chunk_of(to, begin, lane_bytes(send, ranks_));
  if (bytes == 0) return;
  if (own.blocks.contiguous()) {
    sources_[rank_] = own.data + own.blocks.first.offset + begin;
  } else {
    cpu::pack(scratch(send, rank_), own.data, own.blocks, begin, bytes);
    sources_[rank_] = scratch(send, rank_);
  }
  receive.kernel(to.data + to.blocks.first.offset + begin, sources_.data(), ranks_, bytes);
}

std::byte* Chunks::scratch(const Send& send, int64_t rank) {
  const int64_t lane = lane_bytes(send, ranks_);
  const auto bytes = static_cast<size_t>((ranks_ * lane) + 64);
  if (scratch_.size() < bytes) scratch_.resize(bytes);
  return scratch_.data() + (-reinterpret_cast<uintptr_t>(scratch_.data()) % 64) + (rank * lane);
}

}  // namespace anyshard::shm
