// How gateways forward the first message of a call. A parcel is one rank's header, and its payload
// if that is small. Every rank gets every parcel.
#pragma once

#include <ATen/core/Tensor.h>

#include "comm/transport/transport.h"
#include "layout/shape.h"

namespace anyshard {

class Parcels {
 public:
  static at::Tensor wrap(std::span<const std::byte> header, const Send& send, int64_t rank,
                         int64_t ranks);

  // `bytes` has the parcel of each of `senders` in turn. Throws PeerError where it does not.
  void open(at::Tensor bytes, Ints senders, int64_t rank);

  [[nodiscard]] std::span<const std::byte> header_of(int64_t rank) const { return headers_[rank]; }
  [[nodiscard]] bool hold_all_payloads() const { return hold_all_; }
  // What each rank sent this one.
  [[nodiscard]] std::vector<Region> payloads() const { return payloads_; }

 private:
  at::Tensor bytes_;
  std::vector<std::span<const std::byte>> headers_;
  std::vector<Region> payloads_;
  bool hold_all_ = false;
};

}  // namespace anyshard
