#include "comm/device/movement.h"

#include <deque>

#include "kernels/output.h"
#include "kernels/reduce.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

using Tensors = std::vector<at::Tensor>;

at::Tensor new_bytes(int64_t bytes, const Receive& like) {
  return new_output({bytes}, at::kByte, like.pieces[0].tensor->device());
}

template <class Side>
Sizes sizes_by_rank(const Side& side, const Carrier& carrier) {
  Sizes sizes(carrier.backend.getSize());
  for (int64_t peer = 0; peer < std::ssize(sizes); ++peer) sizes[peer] = side.piece(peer).size();
  return sizes;
}

bool are_equal(Ints sizes) { return std::ranges::min(sizes) == std::ranges::max(sizes); }

// The pieces for all ranks, one after another.
at::Tensor packed_to_send(const Send& send, Ints sizes, const Receive& receive) {
  at::Tensor packed = joined_view(send.pieces);
  if (packed.defined()) return packed;
  packed = new_bytes(sum(sizes), receive);
  const std::vector<Region> places = consecutive(packed, sizes);
  for (int64_t peer = 0; peer < std::ssize(sizes); ++peer) copy(places[peer], send.piece(peer));
  return packed;
}

// With asyncOp off, NCCL works on the current stream, which spares two events and its own stream.
template <class Options>
Options options_for(const Carrier& carrier, Options options = {}) {
  options.timeout = carrier.timeout;
  options.asyncOp = false;
  return options;
}

void add(Flight& flight, c10::intrusive_ptr<c10d::Work> work) {
  if (work) flight.works.push_back(std::move(work));
}

// Wraps a call of `place` with copies of its arguments, so that it can run after the caller has
// returned.
std::function<void()> placing(std::span<const Region> arrived, const Receive& receive) {
  const auto owners = std::make_shared<std::deque<at::Tensor>>();
  const auto lasting = [&](std::span<const Region> given) {
    std::vector<Region> regions(given.begin(), given.end());
    for (Region& region : regions) {
      if (region.tensor == nullptr) continue;
      if (owners->empty() || !owners->back().is_same(*region.tensor)) {
        owners->push_back(*region.tensor);
      }
      region.tensor = &owners->back();
    }
    return regions;
  };
  return [owners, from = lasting(arrived), to = lasting(receive.pieces), kernel = receive.kernel,
          op = receive.op] { place(from, {to, kernel, op}); };
}

// Has `move(buffer)` receive all ranks' bytes into one buffer, in rank order. If the result has
// that layout already, it serves as the buffer.
template <class Move>
Flight into_one_buffer(Ints sizes, const Receive& receive, Move move) {
  Flight flight;
  at::Tensor buffer = receive.kernel == nullptr ? joined_view(receive.pieces) : at::Tensor();
  if (!buffer.defined()) {
    buffer = new_bytes(sum(sizes), receive);
    flight.finish = placing(consecutive(buffer, sizes), receive);
  }
  add(flight, move(buffer));
  return flight;
}

Flight send_to_all(const Carrier& carrier, const Send& send, const Receive& receive) {
  c10d::Backend& backend = carrier.backend;
  const int64_t rank = backend.getRank();
  const Sizes sizes = sizes_by_rank(receive, carrier);
  if (sum(sizes) == 0) return {};
  at::Tensor own = sizes[rank] > 0 ? bytes_of(send.piece(rank)) : new_bytes(0, receive);
  const bool even = carrier.uses_own_collectives && are_equal(sizes);
  const auto gather_options = options_for<c10d::AllgatherOptions>(carrier);
  if (even && receive.piece(0).tensor == receive.piece(1).tensor) {
    return into_one_buffer(sizes, receive, [&](at::Tensor& whole) {
      return backend._allgather_base(whole, own, gather_options);
    });
  }

  // Given uneven pieces, NCCL's all-gather makes one launch of a broadcast from each rank. Gloo's
  // refuses them, so it gets those broadcasts.
  const bool has_many_sources = std::ranges::max(sizes) < sum(sizes);
  const bool gathers =
      even || (carrier.uses_own_collectives && has_many_sources && backend.supportsCoalescing());
  std::vector<Tensors> buffers{Tensors(sizes.size())};
  std::vector<Region> arrived(sizes.size());
  for (int64_t peer = 0; peer < std::ssize(sizes); ++peer) {
    const Region& to = receive.piece(peer);
    at::Tensor& buffer = buffers[0][peer];
    const bool is_source = peer == rank && !gathers;
    if (!is_source && receive.kernel == nullptr && to.blocks.contiguous()) {
      buffer = bytes_of(to);
    } else {
      buffer = is_source ? own : new_bytes(to.size(), receive);
      arrived[peer] = region_of(buffer);
    }
  }
  Flight flight;
  if (gathers) {
    Tensors input{own};
    add(flight, backend.allgather(buffers, input, gather_options));
  }
  for (int64_t root = 0; !gathers && root < std::ssize(sizes); ++root) {
    if (sizes[root] == 0) continue;
    Tensors piece{buffers[0][root]};
    add(flight,
        backend.broadcast(piece, options_for(carrier, c10d::BroadcastOptions{.rootRank = root})));
  }
  if (!gathers && receive.kernel == nullptr) {  // while the others' pieces travel
    copy(receive.piece(rank), std::exchange(arrived[rank], {}));
  }
  flight.finish = placing(arrived, receive);
  return flight;
}

Flight send_to_each(const Carrier& carrier, const Send& send, const Receive& receive) {
  Sizes sent = sizes_by_rank(send, carrier);
  const Sizes received = sizes_by_rank(receive, carrier);
  at::Tensor input = packed_to_send(send, sent, receive);
  return into_one_buffer(received, receive, [&](at::Tensor& output) {
    Sizes splits = received;  // Gloo empties the lists
    return carrier.backend.alltoall_base(output, input, splits, sent,
                                         options_for<c10d::AllToAllOptions>(carrier));
  });
}

// A reduction as the backend's own ReduceOp and tensors.
struct OwnReduction {
  at::ScalarType dtype;
  c10d::ReduceOp::RedOpType op;

  OwnReduction(const Region& result, Op wanted)
      : dtype(c10::toRealValueType(result.tensor->scalar_type())), op(c10d::ReduceOp::SUM) {
    if (wanted == Op::Max || dtype == at::kBool) op = c10d::ReduceOp::MAX;
    if (wanted == Op::Min) op = c10d::ReduceOp::MIN;
    if (dtype == at::kBool) dtype = at::kByte;
  }
};

// An average is a sum and then a division. NCCL's own divides each term first, which rounds
// differently.
Flight ending_with(Op op, const at::Tensor& total, const Carrier& carrier) {
  if (op != Op::Avg) return {};
  return {.finish = [total, ranks = carrier.backend.getSize()] { total.div_(ranks); }};
}

// Given uneven pieces, NCCL makes one launch of a reduction to each rank.
Flight reduce_to_each(const Carrier& carrier, const Send& send, const Receive& receive) {
  Sizes sizes = sizes_by_rank(send, carrier);
  if (sum(sizes) == 0) return {};
  const OwnReduction how(receive.pieces[0], receive.op);
  at::Tensor terms = packed_to_send(send, sizes, receive).view(how.dtype);
  Tensors total{bytes_of(receive.pieces[0]).view(how.dtype)};
  const auto options = options_for(carrier, c10d::ReduceScatterOptions{.reduceOp = how.op});
  Flight flight = ending_with(receive.op, total[0], carrier);
  if (are_equal(sizes)) {
    add(flight, carrier.backend._reduce_scatter_base(total[0], terms, options));
  } else {
    for (int64_t& size : sizes) size /= terms.element_size();
    std::vector<Tensors> pieces{terms.split_with_sizes(sizes)};
    add(flight, carrier.backend.reduce_scatter(total, pieces, options));
  }
  return flight;
}

}  // namespace

std::vector<Region> consecutive(const at::Tensor& buffer, Ints sizes) {
  std::vector<Region> regions;
  int64_t offset = 0;
  for (const int64_t size : sizes) {
    regions.push_back(region_of(buffer, Blocks::range(offset, size)));
    offset += size;
  }
  return regions;
}

bool backends_reduce(at::ScalarType dtype, Op op) {
  using enum at::ScalarType;
  const at::ScalarType real = c10::toRealValueType(dtype);
  if (real == Float || real == Double) return op == Op::Sum || op == Op::Avg;
  return real == Bool || real == Byte || real == Char || real == Int || real == Long;
}

Flight launch(const Carrier& carrier, const Send& send, const Receive& receive) {
  if (send.to == Send::kAll) return send_to_all(carrier, send, receive);
  const bool reduces = carrier.uses_own_collectives && receive.kernel != nullptr &&
                       backends_reduce(receive.pieces[0].tensor->scalar_type(), receive.op);
  return (reduces ? reduce_to_each : send_to_each)(carrier, send, receive);
}

Flight launch_all_reduce(const Carrier& carrier, const Region& x, const Region& result, Op op) {
  if (x.size() == 0) return {};
  if (result.data != x.data) copy(result, x);
  const OwnReduction how(result, op);
  Tensors total{bytes_of(result).view(how.dtype)};
  Flight flight = ending_with(op, total[0], carrier);
  add(flight, carrier.backend.allreduce(
                  total, options_for(carrier, c10d::AllreduceOptions{.reduceOp = how.op})));
  return flight;
}

void place(std::span<const Region> arrived, const Receive& receive) {
  if (receive.kernel != nullptr) {
    reduce(receive.pieces[0], arrived, receive.op);
    return;
  }
  for (size_t peer = 0; peer < arrived.size(); ++peer) copy(receive.pieces[peer], arrived[peer]);
}

void place_arrivals(std::vector<Region> arrived, int64_t rank, const Send& send,
                    const Receive& receive) {
  for (int64_t peer = 0; peer < std::ssize(arrived); ++peer) {
    if (peer != rank && arrived[peer].size() != receive.piece(peer).size()) {
      throw PeerError(text("rank ", peer, " did not send what its header says"));
    }
  }
  arrived[rank] = send.piece(rank);
  at::Tensor packed;
  if (receive.kernel != nullptr && !arrived[rank].blocks.contiguous()) {
    packed = at::empty({arrived[rank].size()}, at::kByte);
    copy(region_of(packed), arrived[rank]);
    arrived[rank] = region_of(packed);
  }
  place(arrived, receive);
}

}  // namespace anyshard
