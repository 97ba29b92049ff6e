#include "autograd/halo.h"

#include "autograd/collectives.h"
#include "kernels/halo.h"

namespace anyshard {
namespace {

at::Tensor swap_boxes(const Copies& copies, const Neighbours& neighbours, const at::Tensor& x) {
  if (!neighbours.link.group) return {};
  std::map<int64_t, int64_t> sent, received;
  for (const auto& [peer, boxes] : copies.sends) sent[peer] = size_of_boxes(copies, boxes, x);
  for (const auto& [peer, boxes] : copies.receives)
    received[peer] = size_of_boxes(copies, boxes, x);
  const at::Tensor packed = pack_boxes(copies, x, neighbours.ranks);
  return collective(neighbours.link.group, exchange_with(neighbours, packed, sent, received))
      .tensor;
}

}  // namespace

Joined::Joined(std::shared_ptr<const Copies> copies, Neighbours neighbours, at::Tensor piece)
    : copies_(std::move(copies)), ranks_(neighbours.ranks), piece_(std::move(piece)) {
  {
    const at::NoGradGuard below_autograd;
    if (!piece_.is_meta()) arrived_ = swap_boxes(*copies_, neighbours, piece_);
    if (piece_.is_meta()) ranks_.clear();
    tensor = assemble(*copies_, piece_, arrived_, ranks_);
  }
  if (!wants_grad(piece_)) return;
  neighbours.link.caller += ", backward";
  const auto backward = [copies = copies_, neighbours = std::move(neighbours)](
                            const Tensors& grads, const Tensors& /*saved*/) {
    return Tensors{
        Joined(std::make_shared<Copies>(copies->adjoint()), neighbours, grads[0]).tensor};
  };
  record(piece_, tensor, {"anyshard::halo_backward", backward});
}

Joined::Saved Joined::save(const at::Tensor& needed) const {
  Saved saved;
  const bool is_copy = needed.is_alias_of(tensor) && !needed.is_alias_of(piece_);
  saved.kept_ = {(is_copy ? piece_ : needed).detach(), false};
  if (!is_copy) return saved;
  saved.restore_ = [copies = copies_, ranks = ranks_, arrived = arrived_,
                    sizes = needed.sizes().vec(), strides = needed.strides().vec(),
                    offset = needed.storage_offset()](const at::Tensor& piece) {
    const at::NoGradGuard below_autograd;
    return assemble(*copies, piece, arrived, ranks).as_strided(sizes, strides, offset);
  };
  return saved;
}

at::Tensor Joined::Saved::unpack() const {
  return restore_ ? restore_(kept_.unpack()) : kept_.unpack();
}

at::Tensor pick(const Halo& halo, const at::Tensor& computed) {
  const auto copies = std::make_shared<Copies>(halo.pick);
  for (const int64_t dim : copies->dims) copies->from_lengths.push_back(computed.size(dim));
  return Joined(copies, {}, computed).tensor;
}

at::Tensor resample(const Taps& taps, const at::Tensor& x) {
  at::Tensor result = apply_taps(taps, x.detach());
  if (!wants_grad(x)) return result;
  const Taps transposed{taps.dim, x.size(taps.dim), taps.from, taps.to, taps.weights};
  record(x, result,
         {"anyshard::resample_backward", [transposed](const Tensors& grads, const Tensors&) {
            return Tensors{resample(transposed, grads[0])};
          }});
  return result;
}

}  // namespace anyshard
