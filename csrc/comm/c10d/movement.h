// Moves a call's payload through a c10d backend, as bytes and with no padding.
//
// Gloo refuses uneven all-gathers, lists in all-to-all, int16 and float8, and its MAX drops NaN. So
// this uses only broadcast and alltoall_base, and reduces locally.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/transport.h"

namespace anyshard {

// The backend's limit for each operation, and how to wait for one.
struct Waiting {
  std::chrono::milliseconds timeout;
  std::function<void(c10d::Work&)> wait;
};

void move_payload(c10d::Backend& backend, const Send& send, const Receive& receive,
                  const Waiting& waiting);

// Finishes a call whose bytes have all arrived: `arrived` holds each rank's, contiguous. An entry
// that is empty is already in place.
void place(std::span<const Region> arrived, const Receive& receive);

}  // namespace anyshard
