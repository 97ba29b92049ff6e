// Where things lie in a rank's slot on the board.
//
// A slot is the board's word, the header's length, the sender's offer, the header, and from the
// next cache line the payload: one lane for all ranks, or one for each other rank. It ends with the
// address of each lane's piece, and the times of the last call.
#pragma once

#include <cstring>

#include "comm/handshake/header.h"
#include "comm/transport/shm/board.h"

namespace anyshard::shm {

constexpr int64_t kHeaderBytesAt = Board::kReserved;
constexpr int64_t kOfferAt = 8;
constexpr int64_t kHeaderAt = 16;
constexpr int64_t kAddressBytes = 128;
constexpr int64_t kChunk = int64_t{128} << 10;
constexpr int64_t kLeastLane = 4096;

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

inline int64_t payload_at(int64_t header_bytes) { return round_up(kHeaderAt + header_bytes, 64); }
inline int64_t payload_bytes(int64_t ranks) { return std::max(kChunk, (ranks - 1) * kLeastLane); }

inline int64_t slot_bytes(int64_t ranks) {
  return round_up(payload_at(Header::capacity(ranks)) + payload_bytes(ranks), 128) + kAddressBytes;
}

inline int64_t lane_of(const Send& send, int64_t from, int64_t to) {
  return send.to == Send::kAll ? 0 : to - static_cast<int64_t>(to > from);
}

inline int64_t lane_bytes(const Send& send, int64_t ranks) {
  const int64_t lanes = send.to == Send::kAll ? 1 : ranks - 1;
  return payload_bytes(ranks) / lanes / 64 * 64;
}

inline int64_t address_at(int64_t lane, int64_t ranks) {
  return slot_bytes(ranks) - kAddressBytes + (8 * lane);
}

inline int64_t times_at(int64_t ranks) { return slot_bytes(ranks) - 8; }

}  // namespace anyshard::shm
