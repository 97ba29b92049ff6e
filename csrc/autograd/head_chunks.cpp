#include "autograd/head_chunks.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "kernels/dispatch.h"
#include "kernels/output.h"

namespace anyshard {
namespace {

// How many rows a chunk has: 1/`parts` of all rows, within bounds, since small products are slow.
// It must not depend on this rank's number of classes, because each chunk is one collective.
struct Chunking {
  int64_t parts;
  int64_t fewest_rows;
  int64_t most_rows;
  int64_t classes_at_once;  // in a half-precision product that is added to float32 sums
};

constexpr Chunking kOnCpu{16, 128, 4096, 4096};
// Each chunk reads and writes all of the weight's gradient. A GPU does some 250 operations in the
// time of one byte, so only products of a thousand rows or more outweigh that.
constexpr Chunking kOnDevice{4, 2048, 4096, INT32_MAX};

const Chunking& chunking_of(const Head& head) {
  return has_cpu_kernels(head.input) ? kOnCpu : kOnDevice;
}

struct Chunk {
  int64_t first;
  at::Tensor logits;
  RowQuery rows;

  [[nodiscard]] at::Tensor of(const at::Tensor& x) const {
    return x.narrow(0, first, logits.size(0));
  }
  [[nodiscard]] Tensors of(Tensors tensors) const {
    for (at::Tensor& x : tensors) x = of(x);
    return tensors;
  }
};

// Calls `visit` for each chunk of rows, with one buffer for all their logits. An input with no rows
// still has one chunk, so that the ranks make the same collective.
void for_each_chunk(const Head& head, const std::function<void(const Chunk&)>& visit) {
  const int64_t count = head.input.size(0);
  const Chunking& how = chunking_of(head);
  const int64_t step = std::clamp(ceil_div(count, how.parts), how.fewest_rows, how.most_rows);
  const at::Tensor buffer = new_output({std::min(step, count), head.weight.size(0)},
                                       head.input.scalar_type(), head.input.device());
  for (int64_t first = 0; first < std::max<int64_t>(count, 1); first += step) {
    Chunk chunk{first, buffer.narrow(0, 0, std::min(step, count - first)), head.rows};
    chunk.rows.index = chunk.of(head.rows.index);
    if (head.bias.defined()) {
      at::addmm_out(chunk.logits, head.bias, chunk.of(head.input), head.weight.t());
    } else {
      at::mm_out(chunk.logits, chunk.of(head.input), head.weight.t());
    }
    visit(chunk);
  }
}

// Adds up the chunks' gradients, in float32 where the head has half precision.
class GradientSums {
 public:
  GradientSums(const Head& head, Needs needs) : head_(head) {
    const at::ScalarType wide = at::toOpMathType(head.weight.scalar_type());
    const at::Device device = head.weight.device();
    if (needs[0]) input_ = new_output(head.input.sizes(), head.input.scalar_type(), device);
    if (needs[1]) weight_ = new_output(head.weight.sizes(), wide, device).zero_();
    if (needs[2]) bias_ = new_output({head.weight.size(0)}, wide, device).zero_();
  }

  void add(const Chunk& chunk, const Tensors& kept, const Tensors& seeds) {
    const at::Tensor g = logits_gradient(chunk.logits, chunk.rows, kept, chunk.of(seeds), true);
    if (input_.defined()) {
      at::Tensor rows = chunk.of(input_);
      at::mm_out(rows, g, head_.weight);
    }
    if (weight_.defined() && g.scalar_type() == weight_.scalar_type()) {
      weight_.addmm_(g.t(), chunk.of(head_.input));
    } else if (weight_.defined()) {
      const int64_t classes = chunking_of(head_).classes_at_once;
      for (int64_t first = 0; first < weight_.size(0); first += classes) {
        const at::Tensor total = weight_.slice(0, first, first + classes);
        at::Tensor product = g.new_empty(total.sizes());
        at::mm_out(product, g.narrow(1, first, total.size(0)).t(), chunk.of(head_.input));
        total.add_(product);
      }
    }
    if (bias_.defined()) bias_.add_(g.sum(0));
  }

  [[nodiscard]] Tensors result() const {
    Tensors sums{input_, weight_, bias_};
    for (at::Tensor& sum : sums) sum = sum.defined() ? sum.to(head_.weight.scalar_type()) : sum;
    return sums;
  }

 private:
  const Head& head_;
  at::Tensor input_, weight_, bias_;
};

}  // namespace

std::pair<LogProbs, Tensors> chunked_log_probs(const Link& link, const Head& head,
                                               const Tensors& seeds, Needs needs) {
  const at::NoGradGuard below_autograd;
  const Call meeting = link.call();
  GradientSums sums(head, needs);
  std::array<Tensors, LogProbs::kValues> columns;
  for_each_chunk(head, [&](const Chunk& chunk) {
    bool needs_grad = false;
    const LogProbs part = exchange_stats(link.group, meeting, chunk.logits, chunk.rows, needs_grad);
    const Tensors results = part.all();
    for (size_t i = 0; i < columns.size(); ++i) columns[i].push_back(results[i]);
    if (needs != Needs{}) sums.add(chunk, part.kept(), seeds);
  });
  Tensors joined;
  for (const Tensors& column : columns) joined.push_back(at::cat(column));
  return {LogProbs::of(joined), sums.result()};
}

Tensors chunked_gradients(const Head& head, const Tensors& kept, const Tensors& seeds,
                          Needs needs) {
  GradientSums sums(head, needs);
  for_each_chunk(head, [&](const Chunk& chunk) { sums.add(chunk, chunk.of(kept), seeds); });
  return sums.result();
}

}  // namespace anyshard
