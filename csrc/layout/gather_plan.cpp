#include "layout/gather_plan.h"

#include <algorithm>

#include "layout/errors.h"
#include "layout/wording.h"

namespace anyshard {
namespace {

template <class Value>
std::string each_shapes(std::span<const Shape* const> shapes, Value value) {
  std::vector<std::string> values;
  for (const Shape* shape : shapes) values.push_back(shape != nullptr ? text(value(*shape)) : "");
  return text(by_rank_text(values), ". For tensors of unrelated shapes, use all_gather_list.");
}

}  // namespace

Shape GatherPlan::piece_shape(int64_t rank, int64_t ranks) const {
  Shape result = shape;
  result[dim] = held_length(sizes, rank, ranks);
  return result;
}

Blocks GatherPlan::piece(int64_t rank, int64_t ranks, int64_t item_size) const {
  Blocks blocks{{offsets[rank] * item_size, 0}, outer, interval * item_size, {}};
  for (int64_t run = rank; run < std::ssize(sizes); run += ranks) {
    const Block block{offsets[run] * item_size, step(run) * item_size};
    Block& last = blocks.more.empty() ? blocks.first : blocks.more.back();
    if (block.length == 0) continue;
    if (last.length == 0) {
      last = block;
    } else if (last.offset + last.length == block.offset) {
      last.length += block.length;
    } else {
      blocks.more.push_back(block);
    }
  }
  return blocks;
}

GatherPlan plan_runs(Ints shape, int64_t dim, Sizes sizes) {
  GatherPlan plan;
  plan.shape.assign(shape.begin(), shape.end());
  plan.dim = dim;
  plan.shape[dim] = sum(sizes);
  plan.outer = product(shape.first(dim));
  plan.inner = product(shape.subspan(dim + 1));
  plan.interval = multiply(plan.shape[dim], plan.inner);
  plan.sizes = std::move(sizes);
  plan.offsets.resize(plan.sizes.size());
  for (int64_t run = 1; run < std::ssize(plan.sizes); ++run) {
    plan.offsets[run] = plan.offsets[run - 1] + plan.step(run - 1);
  }
  return plan;
}

GatherPlan plan_gather(std::span<const Shape* const> shapes, int64_t dim,
                       std::string_view collective) {
  const Shape& first = **std::ranges::find_if(shapes, [](const Shape* s) { return s != nullptr; });
  for (const Shape* shape : shapes) {
    if (shape != nullptr && shape->size() != first.size()) {
      throw MismatchError(text(collective, " needs the number of dimensions to agree, but it is ",
                               each_shapes(shapes, [](const Shape& s) { return s.size(); })));
    }
  }
  dim = wrap_dim(dim, std::ssize(first));
  Sizes sizes(shapes.size());
  for (size_t rank = 0; rank < shapes.size(); ++rank) {
    if (shapes[rank] == nullptr) continue;
    const Shape& shape = *shapes[rank];
    for (int64_t d = 0; d < std::ssize(first); ++d) {
      if (d != dim && shape[d] != first[d]) {
        throw MismatchError(text(collective, " along dim ", dim,
                                 " needs the other dimensions to agree, but dim ", d, " is ",
                                 each_shapes(shapes, [d](const Shape& s) { return s[d]; })));
      }
    }
    sizes[rank] = shape[dim];
  }
  return plan_runs(first, dim, std::move(sizes));
}

}  // namespace anyshard
