// Turns what the ranks agreed on at a rendezvous into a transport, or into a channel's wire.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/pairs/channel.h"
#include "comm/shm/segment.h"
#include "layout/shape.h"

namespace anyshard {

struct Links {
  std::vector<Sizes> hosts;               // the ranks that share memory, in order
  std::shared_ptr<shm::Segment> segment;  // of this rank's host, unless it is alone there
  // Among the hosts' first ranks, if this is one and there are several.
  c10::intrusive_ptr<c10d::Backend> gloo;
  // Among all ranks of a backend, where `gloo` is not. It carries nothing: its connections show
  // that a rank has died before its channel was made.
  c10::intrusive_ptr<c10d::Backend> watch;
};

// The bytes at the start of a host's segment, and those after them, which stay unreserved until a
// pair of its ranks makes a channel.
int64_t board_bytes(int64_t ranks);
int64_t channel_bytes(int64_t ranks);

std::unique_ptr<Transport> transport_over(const Links& links, int64_t rank,
                                          const Patience& patience);

// Nothing unless `peer` is on this rank's host.
std::optional<pairs::Wire> wire_within_host(const Links& links, int64_t rank, int64_t peer);

// For the links of two ranks alone, of which this one is `side`.
pairs::Wire wire_over(const Links& links, int64_t side);

}  // namespace anyshard
