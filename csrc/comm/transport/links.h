// Turns what the ranks agreed on at a rendezvous into a transport, or into a channel's wire.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/p2p/channel.h"
#include "comm/transport/shm/segment.h"
#include "layout/shape.h"

namespace anyshard {

struct Links {
  std::vector<Sizes> hosts;               // the ranks that share memory, in order
  std::shared_ptr<shm::Segment> segment;  // of this rank's host, unless it is alone there
  // The Gloo communicator among the hosts' first ranks. It is null on other ranks, and on a single
  // host.
  c10::intrusive_ptr<c10d::Backend> gloo;
  // For anyshard's own backend, a Gloo communicator among all ranks if `gloo` is not one. It
  // carries no data. Its closed connections show that a rank died before its channel was made.
  c10::intrusive_ptr<c10d::Backend> watch;
};

// The sizes of the two parts of a host's shared memory: the slots for collectives, and the space
// for channels, which takes no memory until a pair of ranks uses it.
int64_t board_bytes(int64_t ranks);
int64_t channel_bytes(int64_t ranks);

std::unique_ptr<Transport> transport_over(const Links& links, int64_t rank,
                                          const Patience& patience);

// The shared memory of the channel to `peer`, or nothing if `peer` is on another host.
std::optional<pairs::Wire> wire_within_host(const Links& links, int64_t rank, int64_t peer);

// The channel of a pair that was connected by itself. `side` is this rank's number in the pair, 0
// or 1.
pairs::Wire wire_over(const Links& links, int64_t side);

}  // namespace anyshard
