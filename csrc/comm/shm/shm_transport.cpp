#include "comm/shm/shm_transport.h"

#include <cstring>

#include "comm/header.h"
#include "kernels/cpu/copy_cpu.h"
#include "layout/errors.h"

namespace anyshard::shm {
namespace {

// A slot is the board's word, the header's length, the sender's largest piece, the header, and
// from the next cache line the payload: one lane for all ranks, or one for each other rank.
constexpr int64_t kHeaderBytesAt = Board::kReserved;
constexpr int64_t kLargestAt = 8;
constexpr int64_t kHeaderAt = 16;
constexpr int64_t kChunk = int64_t{128} << 10;
constexpr int64_t kLeastLane = 4096;

int64_t round_up(int64_t bytes, int64_t unit) { return ceil_div(bytes, unit) * unit; }
int64_t payload_at(int64_t header_bytes) { return round_up(kHeaderAt + header_bytes, 64); }
int64_t payload_bytes(int64_t ranks) { return std::max(kChunk, (ranks - 1) * kLeastLane); }

int64_t slot_bytes(int64_t ranks) {
  return round_up(payload_at(Header::capacity(ranks)) + payload_bytes(ranks), 128);
}

int64_t lane_of(const Send& send, int64_t from, int64_t to) {
  return send.to == Send::kAll ? 0 : to - static_cast<int64_t>(to > from);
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

void ShmTransport::post(std::span<const std::byte> header, const Send& send, int64_t begin) {
  std::byte* slot = board_.open();
  std::byte* payload = slot + payload_at(std::ssize(header));
  const int64_t lane = lane_bytes(send);
  for (int64_t to = 0; to < std::ssize(send.pieces); ++to) {
    if (send.to == Send::kEach && to == rank_) continue;
    const Region& piece = send.pieces[to];
    cpu::pack(payload + (lane_of(send, rank_, to) * lane), piece.data, piece.blocks, begin,
              chunk_of(piece, begin, lane));
  }
  // The first line is written last and at once, because the peers are spinning on it.
  if (begin == 0) {
    const auto header_bytes = static_cast<uint32_t>(header.size());
    std::ranges::copy(header, slot + kHeaderAt);
    std::memcpy(slot + kHeaderBytesAt, &header_bytes, sizeof(header_bytes));
    std::memcpy(slot + kLargestAt, &longest_, sizeof(longest_));
  }
  board_.post();
}

void ShmTransport::greet(std::span<const std::byte> header, const Send& send) {
  longest_ = send.largest(rank_);
  post(header, send, 0);
  for (int64_t peer = 0; peer < ranks_; ++peer) {
    if (peer == rank_) continue;
    board_.await(peer);
    uint32_t header_bytes = 0;
    int64_t largest = 0;
    std::memcpy(&header_bytes, board_.slot(peer) + kHeaderBytesAt, sizeof(header_bytes));
    std::memcpy(&largest, board_.slot(peer) + kLargestAt, sizeof(largest));
    if (header_bytes > Header::capacity(ranks_) || largest < 0) {
      throw PeerError(text("rank ", peer, " sent a corrupt header"));
    }
    header_bytes_[peer] = header_bytes;
    longest_ = std::max(longest_, largest);
  }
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
  const int64_t lane = lane_bytes(send);
  int64_t begin = 0;
  while (true) {
    receive.kernel != nullptr ? reduce_chunk(send, receive, begin)
                              : copy_chunk(send, receive, begin);
    begin += lane;
    if (begin >= longest_) break;
    post({}, send, begin);
  }
  // What this rank keeps can be longer than anything that is sent.
  const Region& own = send.piece(rank_);
  const Region& kept = receive.piece(rank_);
  if (receive.kernel == nullptr && own.size() > begin) {
    cpu::copy(kept.data, kept.blocks, own.data, own.blocks, begin, own.size() - begin);
  }
}

void ShmTransport::copy_chunk(const Send& send, const Receive& receive, int64_t begin) {
  const int64_t lane = lane_bytes(send);
  // This rank's own chunk goes first: it is still in the cache, and the peers get time to post.
  const Region& own = send.piece(rank_);
  const Region& kept = receive.piece(rank_);
  cpu::copy(kept.data, kept.blocks, own.data, own.blocks, begin, chunk_of(own, begin, lane));
  for (int64_t peer = 0; peer < ranks_; ++peer) {
    if (peer == rank_) continue;
    board_.await(peer);
    const Region& to = receive.piece(peer);
    cpu::unpack(to.data, to.blocks, begin, lane_from(peer, send, begin == 0),
                chunk_of(to, begin, lane));
  }
}

void ShmTransport::reduce_chunk(const Send& send, const Receive& receive, int64_t begin) {
  const Region& own = send.piece(rank_);
  const Region& to = receive.piece(rank_);
  const int64_t bytes = chunk_of(to, begin, lane_bytes(send));
  for (int64_t peer = 0; peer < ranks_; ++peer) {
    if (peer == rank_) continue;
    board_.await(peer);
    sources_[peer] = lane_from(peer, send, begin == 0);
  }
  if (bytes == 0) return;
  if (own.blocks.contiguous()) {
    sources_[rank_] = own.data + own.blocks.first.offset + begin;
  } else {
    own_chunk_.resize(lane_bytes(send));
    cpu::pack(own_chunk_.data(), own.data, own.blocks, begin, bytes);
    sources_[rank_] = own_chunk_.data();
  }
  receive.kernel(to.data + to.blocks.first.offset + begin, sources_.data(), ranks_, bytes);
}

}  // namespace anyshard::shm
