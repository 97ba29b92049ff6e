#include "comm/transport/gloo/parcels.h"

#include "comm/faults.h"
#include "comm/transport/gloo/gloo_transport.h"
#include "comm/transport/shm/slot.h"
#include "kernels/copy.h"
#include "kernels/cpu/copy_cpu.h"
#include "layout/errors.h"

// A parcel is a label, the header, and each piece after its length. All start on a multiple of 8.
namespace anyshard {
namespace {

struct ParcelLabel {
  uint32_t header_bytes;
  int32_t pieces;  // or kPiecesFollow
};
constexpr int32_t kPiecesFollow = -1;

int64_t in_words(int64_t bytes) { return round_up(bytes, 8); }

}  // namespace

at::Tensor Parcels::wrap(std::span<const std::byte> header, const Send& send, int64_t rank,
                         int64_t ranks) {
  const auto length_of = [&](int64_t i) {
    return send.to == Send::kEach && i == rank ? 0 : send.pieces[i].size();
  };
  int64_t payload = 0;
  for (int64_t i = 0; i < std::ssize(send.pieces); ++i) payload += 8 + in_words(length_of(i));
  const bool rides = payload <= room_for_payload(ranks) + 8;
  int64_t at = int64_t{sizeof(ParcelLabel)} + in_words(std::ssize(header));
  at::Tensor parcel = at::zeros({at + (rides ? payload : 0)}, at::kByte);
  std::byte* data = region_of(parcel).data;
  shm::store(data, ParcelLabel{static_cast<uint32_t>(header.size()),
                               rides ? static_cast<int32_t>(send.pieces.size()) : kPiecesFollow});
  std::ranges::copy(header, data + sizeof(ParcelLabel));
  for (int64_t i = 0; rides && i < std::ssize(send.pieces); ++i) {
    shm::store(data + at, length_of(i));
    cpu::pack(data + at + 8, send.pieces[i].data, send.pieces[i].blocks, 0, length_of(i));
    at += 8 + in_words(length_of(i));
  }
  return parcel;
}

void Parcels::open(at::Tensor bytes, Ints senders, int64_t rank) {
  bytes_ = std::move(bytes);
  headers_.resize(senders.size());
  payloads_.assign(senders.size(), {});
  hold_all_ = true;
  const std::byte* data = region_of(bytes_).data;
  int64_t at = 0;
  for (const int64_t sender : senders) {
    const auto take = [&](int64_t length) {
      if (length < 0 || length > bytes_.numel() - at) {
        throw corrupt_header(sender);
      }
      return std::exchange(at, at + in_words(length));
    };
    const auto label = shm::load<ParcelLabel>(data + take(sizeof(ParcelLabel)));
    headers_[sender] = {data + take(label.header_bytes), label.header_bytes};
    hold_all_ = hold_all_ && label.pieces != kPiecesFollow;
    for (int64_t i = 0; i < label.pieces; ++i) {
      const auto length = shm::load<int64_t>(data + take(8));
      const Region piece = region_of(bytes_, Blocks::range(take(length), length));
      if (label.pieces == 1 || i == rank) payloads_[sender] = piece;
    }
  }
}

}  // namespace anyshard
