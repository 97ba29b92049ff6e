#include "kernels/plan.h"

#include <numeric>

#include "kernels/copy.h"
#include "kernels/dispatch.h"
#include "kernels/output.h"
#include "kernels/reduction.h"
#include "kernels/strided_copy.h"

namespace anyshard {
namespace {

// One end of a transfer: a rank's piece, or the transfer's elements packed in order.
struct End {
  const at::Tensor& tensor;
  int64_t offset;
  bool packed;
};

void run_copy(const End& to, const End& from, const StridedCopy& copy) {
  if (has_cpu_kernels(to.tensor)) {
    cpu::strided_copy(region_of(to.tensor).data, region_of(from.tensor).data, copy,
                      to.tensor.element_size());
    return;
  }
  const auto view = [&](const at::Tensor& tensor, int64_t Move::* side) {
    Shape counts, strides;
    for (const auto& loop : copy.loops) {
      counts.push_back(loop.count);
      strides.push_back(loop.stride.*side);
    }
    return tensor.as_strided(counts, strides, tensor.storage_offset() + copy.start.*side);
  };
  copy_on_device(view(to.tensor, &Move::to), view(from.tensor, &Move::from));
}

// Makes one copy for each choice of an overlap along `dim` and the dimensions after it.
// `packed_size` is the number of the transfer's elements in those dimensions.
void copy_transfer(const End& to, const End& from, const Transfer& transfer, StridedCopy& copy,
                   size_t dim, int64_t packed_size) {
  if (dim == transfer.dims.size()) {
    run_copy(to, from, copy);
    return;
  }
  int64_t length = 0;
  for (const Overlap& overlap : transfer.dims[dim]) length += overlap.size();
  const int64_t packed_stride = packed_size / length;
  const auto place = [&](Move in_pieces, int64_t in_packed) {
    // Dimensions count from the end, since the new piece has one more in front.
    const auto at = [&](const End& end, int64_t position) {
      const int64_t from_end = static_cast<int64_t>(dim) - std::ssize(transfer.dims);
      return end.packed ? in_packed * packed_stride : position * end.tensor.stride(from_end);
    };
    return Move{at(from, in_pieces.from), at(to, in_pieces.to)};
  };
  const Move outer_start = copy.start;
  const size_t outer_loops = copy.loops.size();
  int64_t done = 0;
  for (const Overlap& overlap : transfer.dims[dim]) {
    const Move start = place(overlap.start, done);
    copy.start = {outer_start.from + start.from, outer_start.to + start.to};
    int64_t size = overlap.size();
    done += size;
    for (const auto& loop : overlap.loops) {
      size /= loop.count;
      copy.loops.push_back({loop.count, place(loop.stride, size)});
    }
    if (overlap.length > 1) copy.loops.push_back({overlap.length, place({1, 1}, 1)});
    copy_transfer(to, from, transfer, copy, dim + 1, packed_stride);
    copy.loops.resize(outer_loops);
  }
  copy.start = outer_start;
}

void copy_transfer(const End& to, const End& from, const Transfer& transfer) {
  StridedCopy copy{{from.offset, to.offset}, {}};
  copy_transfer(to, from, transfer, copy, 0, transfer.size);
}

int64_t size_of_others(const std::vector<Transfer>& transfers, int64_t rank) {
  int64_t size = 0;
  for (const Transfer& transfer : transfers) size += transfer.peer == rank ? 0 : transfer.size;
  return size;
}

at::Tensor checked_piece(const Plan& plan, const at::Tensor& piece) {
  TORCH_CHECK_VALUE(piece.sizes() == at::IntArrayRef(plan.from_shape), "the layout gives rank ",
                    plan.rank, " a piece of shape ", at::IntArrayRef(plan.from_shape),
                    ", but it has ", piece.sizes());
  return materialized(piece).detach();
}

}  // namespace

at::Tensor pack(const Plan& plan, const at::Tensor& piece) {
  const at::Tensor source = checked_piece(plan, piece);
  at::Tensor packed =
      new_output({size_of_others(plan.sends, plan.rank)}, piece.scalar_type(), piece.device());
  int64_t offset = 0;
  for (const Transfer& transfer : plan.sends) {
    if (transfer.peer == plan.rank) continue;
    copy_transfer({packed, offset, true}, {source, 0, false}, transfer);
    offset += transfer.size;
  }
  return packed;
}

at::Tensor room_for(const Plan& plan, const at::Tensor& piece) {
  Shape shape = plan.to_shape;
  shape.insert(shape.begin(), plan.terms);
  return new_output(shape, piece.scalar_type(), piece.device());
}

at::Tensor unpack(const Plan& plan, const at::Tensor& piece, const at::Tensor& arrived,
                  const at::Tensor& room) {
  const at::Tensor source = checked_piece(plan, piece);
  const int64_t expected = size_of_others(plan.receives, plan.rank);
  TORCH_CHECK_VALUE(arrived.numel() == expected && arrived.dtype() == piece.dtype() &&
                        arrived.device() == piece.device(),
                    "the plan brings ", expected, " elements like the piece's, but ",
                    arrived.numel(), " of ", arrived.dtype(), " arrived on ", arrived.device());
  const at::Tensor packed = materialized(arrived).detach().contiguous();
  if (size_of_others(plan.receives, -1) < room.numel()) room.zero_();
  int64_t offset = 0;
  for (const Transfer& transfer : plan.receives) {
    const End to{room, transfer.term * room.stride(0), false};
    const bool own = transfer.peer == plan.rank;
    copy_transfer(to, own ? End{source, 0, false} : End{packed, offset, true}, transfer);
    offset += own ? 0 : transfer.size;
  }
  Shape shape;
  for (const Plan::Reduction& each : plan.reductions) shape.push_back(each.ranks);
  shape.insert(shape.end(), plan.to_shape.begin(), plan.to_shape.end());
  at::Tensor terms = room.view(shape).detach();
  for (const Plan::Reduction& each : plan.reductions) {
    const auto op = static_cast<Op>(each.op);
    terms = op == Op::Sum   ? terms.sum(0).to(piece.dtype())
            : op == Op::Avg ? terms.mean(0)
            : op == Op::Max ? terms.amax(0)
                            : terms.amin(0);
  }
  return terms;
}

at::Tensor held_indices(int64_t length, const Shares& shares) {
  at::Tensor indices = new_output({count_held(length, shares)}, at::kLong, at::kCPU);
  auto* next = indices.mutable_data_ptr<int64_t>();
  for_each_stretch(length, shares, [&](int64_t begin, int64_t end) {
    std::iota(next, next + (end - begin), begin);
    next += end - begin;
  });
  return indices;
}

}  // namespace anyshard
