// The transport for several hosts, some with several ranks. The first rank of each host is its
// gateway: it alone uses the network, and reaches the host's other ranks through shared memory. So
// each byte crosses the network once for each host that needs it, and a host's terms of a large
// reduction cross it as one.
#pragma once

#include "comm/transport/gloo/gloo_transport.h"
#include "comm/transport/gloo/parcels.h"
#include "comm/transport/shm/shm_transport.h"

namespace anyshard {

struct HostReduction;

class HostsTransport final : public Transport {
 public:
  // `hosts` lists each host's ranks. `local` joins this host's, and is null if it has only one.
  // `gateways` joins the hosts' first ranks, and is null on the others.
  HostsTransport(std::vector<Sizes> hosts, int64_t rank, std::unique_ptr<shm::ShmTransport> local,
                 c10::intrusive_ptr<c10d::Backend> gateways, const Patience& patience);

  [[nodiscard]] const char* name() const override { return "c10d"; }
  [[nodiscard]] bool spans_hosts() const override { return true; }
  [[nodiscard]] bool reduces_to_all() const override { return true; }
  void greet(std::span<const std::byte> header, const Send& send) override;
  [[nodiscard]] std::span<const std::byte> header_of(int64_t rank) const override;
  void deliver(const Send& send, const Receive& receive) override;
  void check_peers() const override;
  [[nodiscard]] bool has_lost(int64_t rank) const override;
  void abandon() override;

 private:
  [[nodiscard]] const Sizes& here() const { return hosts_[host_]; }

  // The ways of moving a payload that was too large to travel with the header.
  void copy_to_all(const Send& send, const Receive& receive);
  void copy_to_each(const Send& send, const Receive& receive);
  void reduce_to_all(const Send& send, const Receive& receive);
  void reduce_to_each(const Send& send, const Receive& receive);
  // The gateway's part of `copy_to_each`. Gives the bytes for each rank of this host.
  std::vector<at::Tensor> forward(const std::vector<at::Tensor>& tables,
                                  const std::vector<at::Tensor>& outgoing);

  // Reduces the `terms` of this host's ranks onto the gateway, into `room` if that is defined.
  at::Tensor reduce_here(const at::Tensor& terms, const HostReduction& how, at::Tensor room = {});

  // Steps within the host, which all of its ranks make.
  void within_host(const Send& send, const Receive& receive);
  // Gives the gateway each rank's bytes, and the others nothing.
  std::vector<at::Tensor> collect(const Region& own);
  // Scatters the gateway's `pieces`, one for each rank of this host, into each rank's `own`.
  void deal(std::span<const Region> pieces, const Region& own);
  // Broadcasts the gateway's `bytes` to the same region on the host's other ranks.
  void share(const Region& bytes);
  // Broadcasts the gateway's `bytes` to ranks that do not know their length.
  at::Tensor spread(const at::Tensor& bytes);

  // Runs a step that uses the network. If it fails, the host's other ranks are told that the fault
  // is on another host.
  template <class Step>
  void between_hosts(Step step);

  std::vector<Sizes> hosts_;
  int64_t rank_;
  int64_t host_ = 0;
  int64_t place_ = 0;  // of this rank on its host
  Sizes by_host_;      // all ranks, host after host
  Sizes elsewhere_;    // the same, without this host's
  std::unique_ptr<shm::ShmTransport> local_;
  std::unique_ptr<GlooTransport> network_;
  Parcels parcels_;
};

}  // namespace anyshard
