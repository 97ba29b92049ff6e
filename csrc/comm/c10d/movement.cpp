#include "comm/c10d/movement.h"

#include "kernels/output.h"
#include "kernels/reduce.h"
#include "layout/shape.h"

namespace anyshard {
namespace {

at::Tensor bytes_of(const Region& region) {
  return byte_view(*region.tensor, region.blocks.first.offset, region.size());
}

at::Tensor new_bytes(int64_t bytes, at::Device device) {
  return new_output({bytes}, at::kByte, device);
}

// The regions as one view, where they follow each other in one tensor. Otherwise undefined.
at::Tensor joined_view(std::span<const Region> regions) {
  const Region* first = nullptr;
  int64_t end = 0;
  for (const Region& region : regions) {
    if (region.size() == 0) continue;
    if (first == nullptr) {
      first = &region;
      end = region.blocks.first.offset;
    }
    if (!region.blocks.contiguous() || region.tensor != first->tensor ||
        region.blocks.first.offset != end) {
      return {};
    }
    end += region.size();
  }
  if (first == nullptr) return {};
  return byte_view(*first->tensor, first->blocks.first.offset, end - first->blocks.first.offset);
}

std::vector<Region> consecutive(const at::Tensor& buffer, Ints sizes) {
  std::vector<Region> regions;
  int64_t offset = 0;
  for (const int64_t size : sizes) {
    regions.push_back(region_of(buffer, Blocks::range(offset, size)));
    offset += size;
  }
  return regions;
}

// One broadcast a rank, straight into the output where that rank's piece is contiguous there.
void move_to_all(c10d::Backend& backend, const Send& send, const Receive& receive,
                 at::Device device, const Waiting& waiting) {
  const int64_t rank = backend.getRank();
  std::vector<at::Tensor> buffers(backend.getSize());
  std::vector<Region> arrived(buffers.size());
  std::vector<c10::intrusive_ptr<c10d::Work>> works;
  for (int64_t root = 0; root < std::ssize(buffers); ++root) {
    const Region& to = receive.piece(root);
    if (to.size() == 0) continue;
    const bool direct = root != rank && receive.kernel == nullptr && to.blocks.contiguous();
    if (root == rank) {
      buffers[root] = bytes_of(send.piece(rank));
    } else {
      buffers[root] = direct ? bytes_of(to) : new_bytes(to.size(), device);
    }
    if (!direct) arrived[root] = region_of(buffers[root]);
    std::vector<at::Tensor> tensors{buffers[root]};
    works.push_back(backend.broadcast(tensors, {.rootRank = root, .timeout = waiting.timeout}));
  }
  if (receive.kernel == nullptr) copy(receive.piece(rank), std::exchange(arrived[rank], {}));
  for (const auto& work : works) waiting.wait(*work);
  place(arrived, receive);
}

void move_to_each(c10d::Backend& backend, const Send& send, const Receive& receive,
                  at::Device device, const Waiting& waiting) {
  Sizes sent(backend.getSize());
  Sizes received(sent.size());
  for (int64_t peer = 0; peer < std::ssize(sent); ++peer) {
    sent[peer] = send.piece(peer).size();
    received[peer] = receive.piece(peer).size();
  }
  at::Tensor input = joined_view(send.pieces);
  if (!input.defined()) {
    input = new_bytes(sum(sent), device);
    const std::vector<Region> packed = consecutive(input, sent);
    for (int64_t peer = 0; peer < std::ssize(sent); ++peer) copy(packed[peer], send.piece(peer));
  }
  at::Tensor output = receive.kernel == nullptr ? joined_view(receive.pieces) : at::Tensor();
  const bool direct = output.defined();
  if (!direct) output = new_bytes(sum(received), device);
  const std::vector<Region> arrived = consecutive(output, received);  // Gloo empties the lists
  waiting.wait(*backend.alltoall_base(output, input, received, sent, {.timeout = waiting.timeout}));
  if (!direct) place(arrived, receive);
}

}  // namespace

void move_payload(c10d::Backend& backend, const Send& send, const Receive& receive,
                  const Waiting& waiting) {
  const at::Device device = receive.piece(backend.getRank()).tensor->device();
  (send.to == Send::kAll ? move_to_all : move_to_each)(backend, send, receive, device, waiting);
}

void place(std::span<const Region> arrived, const Receive& receive) {
  if (receive.kernel != nullptr) {
    reduce(receive.pieces[0], arrived, receive.op);
    return;
  }
  for (size_t peer = 0; peer < arrived.size(); ++peer) copy(receive.pieces[peer], arrived[peer]);
}

}  // namespace anyshard
