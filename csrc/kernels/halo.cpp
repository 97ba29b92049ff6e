#include "kernels/halo.h"

#include "kernels/output.h"

namespace anyshard {
namespace {

// Calls visit(box of `from`, box of `to`) for each box. Either tensor may be undefined.
template <class Visit>
void for_each_box(Ints dims, const Copies::Boxes& boxes, const at::Tensor& from,
                  const at::Tensor& to, const Visit& visit, size_t i = 0) {
  if (i == boxes.size()) {
    if (i > 0) visit(from, to);
    return;
  }
  for (const auto& [source, target, length] : boxes[i]) {
    for_each_box(dims, boxes, from.defined() ? from.narrow(dims[i], source, length) : from,
                 to.defined() ? to.narrow(dims[i], target, length) : to, visit, i + 1);
  }
}

// The part of `packed` from `offset` on that has the shape of `box`. It moves `offset` past it.
at::Tensor next_box(const at::Tensor& packed, int64_t& offset, const at::Tensor& box) {
  offset += box.numel();
  return packed.narrow(0, offset - box.numel(), box.numel()).view(box.sizes());
}

void zero_around_own(const Copies& copies, const at::Tensor& result) {
  if (copies.own.empty()) result.zero_();
  for (size_t i = 0; i < copies.own.size(); ++i) {
    int64_t done = 0;
    const auto zero_up_to = [&](int64_t end) {
      if (end > done) result.slice(copies.dims[i], done, end).zero_();
    };
    for (const Copies::Stretch& stretch : copies.own[i]) {
      zero_up_to(stretch.to);
      done = stretch.to + stretch.length;
    }
    zero_up_to(copies.to_lengths[i]);
  }
}

bool keeps_all(const Copies& copies, const at::Tensor& x) {
  return copies.receives.empty() && copies.from_lengths == copies.to_lengths &&
         !copies.own.empty() && size_of_boxes(copies, copies.own, x) == x.numel();
}

}  // namespace

int64_t size_of_boxes(const Copies& copies, const Copies::Boxes& boxes, const at::Tensor& x) {
  Shape shape = x.sizes().vec();
  for (size_t i = 0; i < boxes.size(); ++i) {
    int64_t& length = shape[copies.dims[i]] = 0;
    for (const Copies::Stretch& stretch : boxes[i]) length += stretch.length;
  }
  return product(shape);
}

at::Tensor pack_boxes(const Copies& copies, const at::Tensor& x, Ints peers) {
  int64_t size = 0;
  for (const auto& [peer, boxes] : copies.sends) size += size_of_boxes(copies, boxes, x);
  at::Tensor packed = new_output({size}, x.scalar_type(), x.device());
  int64_t offset = 0;
  for (const int64_t peer : peers) {
    if (!copies.sends.contains(peer)) continue;
    for_each_box(copies.dims, copies.sends.at(peer), x, {},
                 [&](const at::Tensor& box, const at::Tensor&) {
                   next_box(packed, offset, box).copy_(box);
                 });
  }
  return packed;
}

at::Tensor assemble(const Copies& copies, const at::Tensor& x, const at::Tensor& arrived,
                    Ints peers) {
  if (keeps_all(copies, x)) return x.detach();
  Shape shape = x.sizes().vec();
  for (size_t i = 0; i < copies.dims.size(); ++i) shape[copies.dims[i]] = copies.to_lengths[i];
  at::Tensor result = new_output(shape, x.scalar_type(), x.device());
  zero_around_own(copies, result);
  for_each_box(copies.dims, copies.own, x, result,
               [](const at::Tensor& from, const at::Tensor& to) { to.copy_(from); });
  int64_t offset = 0;
  for (const int64_t peer : peers) {
    if (!copies.receives.contains(peer)) continue;
    for_each_box(copies.dims, copies.receives.at(peer), {}, result,
                 [&](const at::Tensor&, const at::Tensor& box) {
                   const at::Tensor values = next_box(arrived, offset, box);
                   copies.adds ? box.add_(values) : box.copy_(values);
                 });
  }
  return result;
}

}  // namespace anyshard
