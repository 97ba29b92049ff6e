#include "comm/transport/links.h"

#include "comm/p2p/relay.h"
#include "comm/transport/gloo/hosts_transport.h"
#include "comm/transport/shm/slot.h"

namespace anyshard {
namespace {

// A channel is mapped by itself, so it starts on a page of any size that Linux has.
constexpr int64_t kLargestPage = int64_t{64} << 10;
constexpr int64_t kChannelStride = ((pairs::Duplex::kBytes / kLargestPage) + 1) * kLargestPage;

// A host's other ranks time out this much later than its gateway. The gateway's error names the
// real cause, where theirs could only name the gateway.
constexpr std::chrono::milliseconds kGatewaysLead{500};

const Sizes& host_of(const Links& links, int64_t rank) {
  return *std::ranges::find_if(links.hosts,
                               [&](auto& ranks) { return std::ranges::count(ranks, rank) > 0; });
}

int64_t place_of(const Sizes& host, int64_t rank) {
  return std::ranges::find(host, rank) - host.begin();
}

}  // namespace

int64_t board_bytes(int64_t ranks) { return shm::ShmTransport::bytes_needed(ranks); }

int64_t channel_bytes(int64_t ranks) {
  return kLargestPage + (ranks * (ranks - 1) / 2 * kChannelStride);
}

std::unique_ptr<Transport> transport_over(const Links& links, int64_t rank,
                                          const Patience& patience) {
  if (std::ranges::all_of(links.hosts, [](auto& ranks) { return ranks.size() == 1; })) {
    return std::make_unique<GlooTransport>(links.gloo, patience);
  }
  const Sizes& here = host_of(links, rank);
  Patience locally = patience;
  if (links.hosts.size() > 1 && rank != here[0]) {
    locally.timeout = [own = patience.timeout] { return own() + kGatewaysLead; };
  }
  std::unique_ptr<shm::ShmTransport> local;
  if (const auto& segment = links.segment) {
    local = std::make_unique<shm::ShmTransport>(
        segment->data(), place_of(here, rank), std::ssize(here),
        [segment](int64_t place) { return segment->is_claimed(place); }, locally, here);
  }
  if (links.hosts.size() == 1) return local;
  return std::make_unique<HostsTransport>(links.hosts, rank, std::move(local), links.gloo,
                                          patience);
}

std::optional<pairs::Wire> wire_within_host(const Links& links, int64_t rank, int64_t peer) {
  const Sizes& here = host_of(links, rank);
  const int64_t own = place_of(here, rank);
  const int64_t other = place_of(here, peer);
  if (other == std::ssize(here)) return std::nullopt;
  const auto [low, high] = std::minmax(own, other);
  const int64_t offset = round_up(board_bytes(std::ssize(here)), kLargestPage) +
                         (((high * (high - 1) / 2) + low) * kChannelStride);
  const std::shared_ptr<std::byte> memory = links.segment->reserve(offset, pairs::Duplex::kBytes);
  const int side = own == low ? 0 : 1;
  return pairs::Wire{{memory.get(), side, 1 - side}, [memory, segment = links.segment, other] {
                       return segment->is_claimed(other);
                     }};
}

pairs::Wire wire_over(const Links& links, int64_t side) {
  return links.gloo ? relayed_wire(links.gloo) : *wire_within_host(links, side, 1 - side);
}

}  // namespace anyshard
