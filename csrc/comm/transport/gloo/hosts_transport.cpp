#include "comm/transport/gloo/hosts_transport.h"

#include <ATen/OpMathType.h>

#include "comm/transport/shm/slot.h"
#include "kernels/output.h"
#include "kernels/reduce.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

using RegionList = std::vector<Region>;

// Up to this many bytes received, the gateways all-reduce in one exchange and not in two.
constexpr int64_t kOneExchange = int64_t{64} << 10;

at::Tensor host_bytes(int64_t bytes) { return new_output({bytes}, at::kByte, at::kCPU); }

std::span<const std::byte> span_of(const at::Tensor& tensor) {
  return {region_of(tensor).data, tensor.nbytes()};
}

RegionList regions_of(const std::vector<at::Tensor>& tensors) {
  RegionList regions;
  for (const at::Tensor& tensor : tensors) regions.push_back(region_of(tensor));
  return regions;
}

template <class Side>
RegionList pieces_for(const Side& side, Ints ranks) {
  RegionList regions;
  for (const int64_t rank : ranks) regions.push_back(side.piece(rank));
  return regions;
}

Sizes sizes_of(std::span<const Region> regions) {
  Sizes sizes;
  for (const Region& region : regions) sizes.push_back(region.size());
  return sizes;
}

// Several regions as one contiguous run of bytes: in place if they are adjacent, and otherwise
// copied to a buffer.
class Bundle {
 public:
  explicit Bundle(RegionList parts) : parts_(std::move(parts)), bytes_(joined_view(parts_)) {
    if (bytes_.defined()) return;
    bytes_ = host_bytes(sum(sizes_of(parts_)));
    is_buffer_ = true;
  }

  [[nodiscard]] const at::Tensor& bytes() const { return bytes_; }
  [[nodiscard]] const at::Tensor& packed() const {
    for_each_part([](const Region& part, const Region& place) { copy(place, part); });
    return bytes_;
  }
  void unpack() const {
    for_each_part([](const Region& part, const Region& place) { copy(part, place); });
  }

 private:
  template <class Move>
  void for_each_part(Move move) const {
    if (!is_buffer_) return;
    const RegionList places = consecutive(bytes_, sizes_of(parts_));
    for (size_t i = 0; i < parts_.size(); ++i) move(parts_[i], places[i]);
  }

  RegionList parts_;
  at::Tensor bytes_;
  bool is_buffer_ = false;
};

// One region for each of `count` ranks, all empty but the first.
RegionList only_first(const Region& region, size_t count) {
  RegionList regions(count);
  regions[0] = region;
  return regions;
}

}  // namespace

// How a host reduces its own ranks' terms. Its partial result stays in float32 and is not yet
// divided for an average.
struct HostReduction {
  at::ScalarType dtype;
  at::ScalarType wide;
  bool divides;
  Op op;
  ReduceKernel kernel;

  explicit HostReduction(const Receive& receive)
      : dtype(receive.pieces[0].tensor->scalar_type()),
        wide(receive.op != Op::Max && receive.op != Op::Min && is_narrow(dtype)
                 ? at::toOpMathType(dtype)
                 : dtype),
        divides(receive.op == Op::Avg),
        op(divides ? Op::Sum : receive.op),
        kernel(reduce_kernel(wide, op)) {}

  [[nodiscard]] at::Tensor terms(const at::Tensor& bytes) const {
    return bytes.view(dtype).to(wide);
  }
  [[nodiscard]] Receive into(const Region& region) const { return {{&region, 1}, kernel, op}; }
  [[nodiscard]] at::Tensor finished(const at::Tensor& total, int64_t ranks) const {
    if (divides) (total.is_complex() ? at::view_as_real(total) : total).div_(ranks);
    return total.to(dtype);
  }
};

HostsTransport::HostsTransport(std::vector<Sizes> hosts, int64_t rank,
                               std::unique_ptr<shm::ShmTransport> local,
                               c10::intrusive_ptr<c10d::Backend> gateways, const Patience& patience)
    : hosts_(std::move(hosts)), rank_(rank), local_(std::move(local)) {
  for (int64_t host = 0; host < std::ssize(hosts_); ++host) {
    const Sizes& ranks = hosts_[host];
    by_host_.insert(by_host_.end(), ranks.begin(), ranks.end());
    if (const auto found = std::ranges::find(ranks, rank); found != ranks.end()) {
      host_ = host;
      place_ = found - ranks.begin();
    } else {
      elsewhere_.insert(elsewhere_.end(), ranks.begin(), ranks.end());
    }
  }
  if (!gateways) return;
  const auto check = [this, own = patience.check] {
    own();
    check_peers();
  };
  network_ =
      std::make_unique<GlooTransport>(std::move(gateways), Patience{patience.timeout, check});
}

void HostsTransport::check_peers() const {
  if (local_) local_->check_peers();
}

bool HostsTransport::has_lost(int64_t rank) const {
  for (int64_t host = 0; host < std::ssize(hosts_); ++host) {
    const auto found = std::ranges::find(hosts_[host], rank);
    if (found == hosts_[host].end()) continue;
    if (host == host_) return local_ && local_->has_lost(found - here().begin());
    return network_ && rank == hosts_[host][0] && network_->has_lost(host);
  }
  return false;
}

void HostsTransport::abandon() {
  if (local_) local_->abandon();
  if (network_) network_->abandon();
}

template <class Step>
void HostsTransport::between_hosts(Step step) {
  if (!network_) return;
  try {
    step();
  } catch (const PeerError&) {
    if (local_) local_->blame_another_host();
    throw;
  }
}

void HostsTransport::within_host(const Send& send, const Receive& receive) {
  if (!local_) {
    copy(receive.piece(0), send.piece(0));
    return;
  }
  local_->greet({}, send);
  local_->deliver(send, receive);
}

std::vector<at::Tensor> HostsTransport::collect(const Region& own) {
  if (!local_) return {bytes_of(own)};
  const int64_t size = own.size();
  const RegionList sent = only_first(network_ ? Region() : own, here().size());
  local_->greet(std::as_bytes(std::span(&size, 1)), {Send::kEach, sent});
  std::vector<at::Tensor> arrived;
  for (int64_t peer = 0; network_ && peer < std::ssize(here()); ++peer) {
    arrived.push_back(peer == 0 ? bytes_of(own)
                                : host_bytes(shm::load<int64_t>(local_->header_of(peer).data())));
  }
  RegionList into = regions_of(arrived);
  into.resize(here().size());
  into[0] = {};
  local_->deliver({Send::kEach, sent}, {into});
  return arrived;
}

void HostsTransport::deal(std::span<const Region> pieces, const Region& own) {
  const RegionList into = only_first(own, here().size());
  within_host({Send::kEach, pieces}, {into});
}

void HostsTransport::share(const Region& bytes) {
  const RegionList into = only_first(bytes, here().size());
  within_host({Send::kAll, {&bytes, network_ ? 1U : 0U}}, {into});
}

at::Tensor HostsTransport::spread(const at::Tensor& bytes) {
  if (!local_) return bytes;
  const Region sent = network_ ? region_of(bytes) : Region();
  const int64_t size = sent.size();
  local_->greet(std::as_bytes(std::span(&size, 1)), {Send::kAll, {&sent, 1}});
  at::Tensor arrived =
      network_ ? bytes : host_bytes(shm::load<int64_t>(local_->header_of(0).data()));
  const RegionList into = only_first(region_of(arrived), here().size());
  local_->deliver({Send::kAll, {&sent, 1}}, {into});
  return arrived;
}

void HostsTransport::greet(std::span<const std::byte> header, const Send& send) {
  const at::Tensor own = Parcels::wrap(header, send, rank_, std::ssize(by_host_));
  const std::vector<at::Tensor> from_here = collect(region_of(own));
  at::Tensor all;
  between_hosts([&] {
    const at::Tensor block = Bundle(regions_of(from_here)).packed();
    network_->greet(span_of(block), {});
    std::vector<std::span<const std::byte>> blocks;
    size_t total = 0;
    for (int64_t host = 0; host < std::ssize(hosts_); ++host) {
      blocks.push_back(host == host_ ? span_of(block) : network_->header_of(host));
      total += blocks.back().size();
    }
    all = host_bytes(static_cast<int64_t>(total));
    std::byte* at = region_of(all).data;
    for (const auto& each : blocks) at = std::ranges::copy(each, at).out;
  });
  parcels_.open(spread(all), by_host_, rank_);
}

std::span<const std::byte> HostsTransport::header_of(int64_t rank) const {
  return parcels_.header_of(rank);
}

void HostsTransport::deliver(const Send& send, const Receive& receive) {
  if (parcels_.hold_all_payloads()) {
    place_arrivals(parcels_.payloads(), rank_, send, receive);
  } else if (send.to == Send::kAll) {
    receive.kernel != nullptr ? reduce_to_all(send, receive) : copy_to_all(send, receive);
  } else {
    receive.kernel != nullptr ? reduce_to_each(send, receive) : copy_to_each(send, receive);
  }
}

void HostsTransport::copy_to_all(const Send& send, const Receive& receive) {
  const RegionList from_here = pieces_for(receive, here());
  within_host(send, {from_here});
  const Bundle from_elsewhere(pieces_for(receive, elsewhere_));
  between_hosts([&] {
    const Bundle ours(from_here);
    const Region sent = region_of(ours.packed());
    Sizes sizes;
    for (const Sizes& ranks : hosts_) sizes.push_back(sum(sizes_of(pieces_for(receive, ranks))));
    sizes[host_] = 0;
    RegionList into = consecutive(from_elsewhere.bytes(), sizes);
    into[host_] = sent;
    network_->move({Send::kAll, {&sent, 1}}, {into});
  });
  share(region_of(from_elsewhere.bytes()));
  from_elsewhere.unpack();
}

void HostsTransport::copy_to_each(const Send& send, const Receive& receive) {
  const RegionList to_here = pieces_for(send, here());
  const RegionList from_here = pieces_for(receive, here());
  within_host({Send::kEach, to_here}, {from_here});

  // Each rank tells its gateway how many bytes it sends to, and expects from, each rank on another
  // host.
  const RegionList outgoing = pieces_for(send, elsewhere_);
  const RegionList incoming = pieces_for(receive, elsewhere_);
  Sizes sizes = sizes_of(outgoing);
  for (const Region& region : incoming) sizes.push_back(region.size());
  const at::Tensor table = at::tensor(sizes, at::kLong);
  const std::vector<at::Tensor> tables = collect(region_of(table));
  const std::vector<at::Tensor> sent = collect(region_of(Bundle(outgoing).packed()));
  std::vector<at::Tensor> arrived;
  between_hosts([&] { arrived = forward(tables, sent); });
  const Bundle from_elsewhere(incoming);
  deal(regions_of(arrived), region_of(from_elsewhere.bytes()));
  from_elsewhere.unpack();
}

// What one host sends another is ordered by sender, and then by receiver.
std::vector<at::Tensor> HostsTransport::forward(const std::vector<at::Tensor>& tables,
                                                const std::vector<at::Tensor>& outgoing) {
  const size_t others = elsewhere_.size();
  std::vector<at::Tensor> arrived;
  arrived.reserve(tables.size());    // the regions below point at its tensors
  std::vector<RegionList> from, to;  // by this host's rank, and then by the other
  for (size_t place = 0; place < tables.size(); ++place) {
    const Ints sizes(reinterpret_cast<const int64_t*>(region_of(tables[place]).data), 2 * others);
    arrived.push_back(host_bytes(sum(sizes.last(others))));
    from.push_back(consecutive(outgoing[place], sizes.first(others)));
    to.push_back(consecutive(arrived.back(), sizes.last(others)));
  }
  RegionList sent_parts, received_parts;
  Sizes sent_sizes(hosts_.size()), received_sizes(hosts_.size());
  size_t first = 0;
  for (int64_t host = 0; host < std::ssize(hosts_); ++host) {
    const size_t end = host == host_ ? first : first + hosts_[host].size();
    for (const RegionList& pieces : from) {
      for (size_t other = first; other < end; ++other) {
        sent_sizes[host] += sent_parts.emplace_back(pieces[other]).size();
      }
    }
    for (size_t other = first; other < end; ++other) {
      for (const RegionList& pieces : to) {
        received_sizes[host] += received_parts.emplace_back(pieces[other]).size();
      }
    }
    first = end;
  }
  const Bundle sent(std::move(sent_parts)), received(std::move(received_parts));
  const RegionList pieces = consecutive(sent.packed(), sent_sizes);
  const RegionList into = consecutive(received.bytes(), received_sizes);
  network_->move({Send::kEach, pieces}, {into});
  received.unpack();
  return arrived;
}

at::Tensor HostsTransport::reduce_here(const at::Tensor& terms, const HostReduction& how,
                                       at::Tensor room) {
  if (!local_ && !room.defined()) return terms;
  if (!network_ || !room.defined())
    room = new_output({network_ ? terms.numel() : 0}, how.wide, at::kCPU);
  const RegionList sent = only_first(region_of(terms), here().size());
  const Region into = region_of(room);
  within_host({Send::kEach, sent, /*reduced=*/true}, how.into(into));
  return room;
}

void HostsTransport::reduce_to_all(const Send& send, const Receive& receive) {
  const Region& result = receive.pieces[0];
  if (result.size() == 0) return;
  const HostReduction how(receive);
  const at::Tensor terms = how.terms(bytes_of(send.piece(rank_)));
  const at::Tensor total = reduce_here(
      terms, how, how.wide == how.dtype ? bytes_of(result).view(how.dtype) : at::Tensor());
  between_hosts([&] {
    const Region whole = region_of(total);
    const int64_t hosts = std::ssize(hosts_);
    if (hosts == 2 || whole.size() * (hosts - 1) <= kOneExchange) {
      network_->move({Send::kAll, {&whole, 1}}, how.into(whole));
    } else {
      Sizes sizes = chunk_sizes(total.numel(), hosts);
      for (int64_t& size : sizes) size *= total.element_size();
      const RegionList parts = consecutive(total, sizes);
      network_->move({Send::kEach, parts}, how.into(parts[host_]));
      network_->move({Send::kAll, {&parts[host_], 1}}, {parts});
    }
    copy(result, region_of(how.finished(total, std::ssize(by_host_))));
  });
  share(result);
}

void HostsTransport::reduce_to_each(const Send& send, const Receive& receive) {
  const Bundle own(pieces_for(send, by_host_));
  if (own.bytes().numel() == 0) return;
  const HostReduction how(receive);
  const at::Tensor partial = reduce_here(how.terms(own.packed()), how);
  at::Tensor total;
  RegionList pieces;
  between_hosts([&] {
    const auto growth =
        static_cast<int64_t>(at::elementSize(how.wide) / at::elementSize(how.dtype));
    Sizes sizes;
    for (const Sizes& ranks : hosts_) {
      sizes.push_back(growth * sum(sizes_of(pieces_for(send, ranks))));
    }
    total = new_output({sizes[host_] / partial.element_size()}, how.wide, at::kCPU);
    const RegionList sent = consecutive(partial, sizes);
    const Region into = region_of(total);
    network_->move({Send::kEach, sent}, how.into(into));
    total = how.finished(total, std::ssize(by_host_));
    pieces = consecutive(total, sizes_of(pieces_for(send, here())));
  });
  deal(pieces, receive.pieces[0]);
}

}  // namespace anyshard
