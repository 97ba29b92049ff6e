// Moves a call's payload through a c10d backend, with no padding.
//
// Data that is only moved travels as bytes, since backends refuse some dtypes. A reduction is the
// backend's own where that gives the documented result, and is otherwise made locally.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/transport/transport.h"
#include "layout/shape.h"

namespace anyshard {

struct Carrier {
  c10d::Backend& backend;
  std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
  // If false, only broadcasts and all-to-alls are used, and every sum is computed here in rank
  // order.
  bool uses_own_collectives = true;
};

// A transfer that the backend has started. It keeps its tensors alive.
struct Flight {
  // None where the backend has put the work on the current stream, as NCCL does.
  std::vector<c10::intrusive_ptr<c10d::Work>> works;
  // The local work that remains once those are done.
  std::function<void()> finish = [] {};
};

Flight launch(const Carrier& carrier, const Send& send, const Receive& receive);

// Whether the backend's own reduction gives the documented result. NCCL and Gloo drop NaN in a
// maximum or minimum, round half precision after each addition, and lack some integer types.
bool backends_reduce(at::ScalarType dtype, Op op);

// Only where `backends_reduce`. The result may be `x`.
Flight launch_all_reduce(const Carrier& carrier, const Region& x, const Region& result, Op op);

// Finishes a call whose bytes have all arrived: `arrived` holds each rank's, contiguous. An entry
// that is empty is already in place.
void place(std::span<const Region> arrived, const Receive& receive);
// The same, where the entry of `rank` itself is still to be taken from `send`. Throws PeerError if
// another has the wrong size.
void place_arrivals(std::vector<Region> arrived, int64_t rank, const Send& send,
                    const Receive& receive);

// Cuts the bytes of `buffer` into regions of these sizes.
std::vector<Region> consecutive(const at::Tensor& buffer, Ints sizes);

}  // namespace anyshard
