#include "autograd/halo.h"

#include "autograd/collectives.h"
#include "kernels/halo.h"
#include "layout/encoding.h"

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

const Operator& halo_operator() {
  const auto joined = [](const Values& v, bool is_below_autograd) {
    Neighbours neighbours = Neighbours::of_operator(std::span(v).subspan(3));
    neighbours.link.is_from_operator = !is_below_autograd;
    return Joined(decoded_plan<Copies>(v[2].toIntVector()), neighbours, v[0].toTensor()).tensor;
  };
  static const Operator instance(
      text("halo(Tensor x, SymInt[] shape, int[] copies, ", Neighbours::schema(), ") -> Tensor"),
      [=](const Values& v) {
        const at::Tensor y = joined(v, true);
        return Values{y.is_alias_of(v[0].toTensor()) ? y.clone(at::MemoryFormat::Contiguous) : y};
      },
      [=](const Values& v) { return Values{joined(v, false)}; });
  return instance;
}

const Operator& resample_operator() {
  static const Operator instance(
      "resample(Tensor x, SymInt[] shape, int dim, Tensor outputs, Tensor inputs, Tensor weights) "
      "-> Tensor",
      [](const Values& v) {
        const int64_t dim = v[2].toInt();
        const Taps taps{dim, v[1].toSymIntVector()[dim].expect_int(), v[3].toTensor(),
                        v[4].toTensor(), v[5].toTensor()};
        return Values{apply_taps(taps, v[0].toTensor())};
      },
      [](const Values& v) {
        Values results = resample_operator().below_autograd(v);
        const at::Tensor& x = v[0].toTensor();
        const auto backward = [shape = x.sym_sizes().vec(), dim = v[2]](const Tensors& grads,
                                                                        const Tensors& saved) {
          return tensors_of(
              resample_operator()({grads[0], shape, dim, saved[1], saved[0], saved[2]}));
        };
        if (wants_grad(x)) {
          record(x, results[0].toTensor(),
                 {"anyshard::resample_backward", backward, tensors_of(std::span(v).last(3))});
        }
        return results;
      });
  return instance;
}

}  // namespace

Joined::Joined(std::shared_ptr<const Copies> copies, Neighbours neighbours, at::Tensor piece)
    : copies_(std::move(copies)), ranks_(neighbours.ranks), piece_(std::move(piece)) {
  if (neighbours.link.uses_operators()) {
    SymSizes shape = piece_.sym_sizes().vec();
    for (size_t i = 0; i < copies_->dims.size(); ++i)
      shape[copies_->dims[i]] = copies_->to_lengths[i];
    const Values arguments = neighbours.after({piece_, shape, encoded_plan(*copies_)});
    tensor = halo_operator().below_autograd(arguments)[0].toTensor();
  } else {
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

at::Tensor resample(const Taps& taps, const at::Tensor& x) {
  SymSizes shape = x.sym_sizes().vec();
  shape[taps.dim] = taps.length;
  return resample_operator()({x, shape, taps.dim, taps.to, taps.from, taps.weights})[0].toTensor();
}

void define_halo_operators() {
  halo_operator();
  resample_operator();
}

}  // namespace anyshard
