#include "autograd/ring_pass.h"

#include <ATen/ATen.h>

#include "autograd/ring_blocks.h"
#include "kernels/attention.h"
#include "kernels/keyed_draws.h"
#include "layout/tiles.h"

namespace anyshard {
namespace {

constexpr double kNever = -std::numeric_limits<double>::infinity();

// The longest side of a tile. The unfused form holds a tile's scores in memory, so its tiles are
// small.
constexpr int64_t kUnfusedSide = 512;
constexpr int64_t kLeastFusedSide = 1024;
constexpr int64_t kTilesInAPiece = 2;
// The CPU's fused kernel also computes the masked half of a causal tile of up to 512 rows, so
// smaller causal tiles waste less.
constexpr int64_t kCausalSideOnCpu = 256;

// Keys that this rank attends to: its own, or a block that arrives.
struct Source {
  const Spans* positions;
  std::vector<Tile> tiles;
  uint64_t number;
  KeysAndValues block = {};
  at::Tensor columns = {};  // the positions, where a mask or dropout needs them
};

at::Tensor on_device_of(const at::Tensor& x, const Sizes& values) {
  return at::tensor(values, at::kLong).to(x.device(), at::kLong, true);
}

// One forward or backward pass. All tensors have four dimensions.
class RingPass {
 public:
  RingPass(const RingCall& call, const Tensors& inputs, at::Tensor seed)
      : call_(call),
        ring_(*call.ring),
        query_(inputs[0]),
        own_{inputs[1], inputs[2]},
        mask_(inputs[3]),
        seed_(std::move(seed)),
        wide_(query_.options().dtype(at::promote_types(query_.scalar_type(), at::kFloat))),
        is_fused_(call.dropout == 0 && !call.mask_needs_grad &&
                  has_fused_attention(query_, own_.key, own_.value)) {
    const bool is_quick = is_fused_ && (query_.is_cpu() || !mask_.defined());
    const int64_t side = is_quick
                             ? std::max(kLeastFusedSide, ceil_div(query_.size(2), kTilesInAPiece))
                             : kUnfusedSide;
    const Sides sides{side, query_.is_cpu() ? kCausalSideOnCpu : side};
    const auto add = [&](const Spans& positions) {
      const bool has_work = query_.size(0) * query_.size(1) > 0;
      sources_.push_back(
          {&positions,
           tiles_of(ring_.visibility, has_work ? ring_.queries : Spans(), positions, sides),
           sources_.size()});
    };
    add(ring_.keys);
    for (const Ring::Round& round : ring_.rounds) add(round.received);
    fill(sources_[0], own_);
  }

  Tensors forward() {
    const Shape rows = query_.sizes().slice(0, 3).vec();
    at::Tensor log_sum = at::full(rows, kNever, wide_);
    at::Tensor result = at::zeros({rows[0], rows[1], rows[2], own_.value.size(3)}, wide_);
    go_round([&](const Source& source, const Tile& tile) {
      const auto [values, own] = attend(operands_of(source, tile));
      const at::Tensor before = rows_of(log_sum, tile);
      const at::Tensor after = at::logaddexp(before, own);
      const at::Tensor shift = finite(after);
      rows_of(result, tile)
          .mul_((before - shift).exp_().unsqueeze(3))
          .addcmul_(values, (own - shift).exp_().unsqueeze(3));
      before.copy_(after);
    });
    if (!call_.merging.empty()) {
      const at::Tensor shift = finite(merged(log_sum, Op::Max));
      const at::Tensor share = (log_sum - shift).exp_();
      at::Tensor total;
      std::tie(result, total) = normalized(result.mul_(share.unsqueeze(3)), share);
      log_sum = total.log() + shift;
    }
    return {result.to(query_.dtype()), finite(log_sum)};
  }

  Tensors backward(const at::Tensor& grad, const at::Tensor& result, const at::Tensor& log_sum) {
    const auto zeros_for = [&](const at::Tensor& x) { return at::zeros(x.sizes(), wide_); };
    const at::Tensor of_query = zeros_for(query_);
    const bool returns = call_.keys_need_grad;
    const KeysAndValues of_own =
        returns ? KeysAndValues{zeros_for(own_.key), zeros_for(own_.value)} : KeysAndValues();
    const at::Tensor of_mask = call_.mask_needs_grad ? zeros_for(mask_) : at::Tensor();
    at::Tensor of_block;
    const auto gradient_of = [&](const Source& source) {
      if (!of_block.defined()) of_block = at::zeros({own_.elements_of(*source.positions)}, wide_);
      return own_.unpacked(of_block, count_of(*source.positions));
    };
    const auto on_tile = [&](const Source& source, const Tile& tile) {
      const auto terms = attention_gradients(operands_of(source, tile), rows_of(grad, tile),
                                             rows_of(result, tile), rows_of(log_sum, tile));
      rows_of(of_query, tile).add_(terms[0]);
      if (returns) {
        const KeysAndValues to =
            (source.number == 0 ? of_own : gradient_of(source)).rows(tile.columns);
        to.key.add_(terms[1]);
        to.value.add_(terms[2]);
      }
      if (!of_mask.defined()) return;
      const at::Tensor rows = mask_rows(of_mask, tile);
      const Shape shape{rows.size(0), rows.size(1), rows.size(2), tile.columns.length()};
      rows.index_add_(3, mask_columns(source, tile), terms[3].sum_to_size(shape));
    };
    std::optional<Pending> returning;
    const auto take_returned = [&](size_t round) {
      of_own.add_packed(returning->wait().tensor, ring_.rounds[round].sent);
      returning.reset();
    };
    go_round(on_tile, [&](size_t round) {
      if (!returns) return;
      gradient_of(sources_[round + 1]);
      const at::Tensor gradient = std::exchange(of_block, {});
      if (returning) take_returned(round - 1);
      start(returning, passing_back(call_.neighbours, ring_.rounds[round], own_, gradient));
    });
    if (returning) take_returned(ring_.rounds.size() - 1);
    return {of_query, of_own.key, of_own.value, of_mask};
  }

  // For a second derivative. It keeps every block, and all of this rank's scores.
  at::Tensor in_plain_operations() {
    Tensors keys, values, biases, kept;
    for (Source& source : sources_) {
      const int64_t count = count_of(*source.positions);
      if (source.number > 0) {
        const Call call = passing_on(call_.neighbours, ring_.rounds[source.number - 1], own_);
        fill(source, own_.unpacked(collective(call_.neighbours.link.group, call).tensor, count));
      }
      keys.push_back(source.block.key);
      values.push_back(source.block.value);
      at::Tensor bias = at::full({1, 1, query_.size(2), count}, kNever, wide_);
      kept.push_back(at::ones({query_.size(0), query_.size(1), query_.size(2), count}, wide_));
      for (const Tile& tile : source.tiles) {
        const auto within = [&](const at::Tensor& x) {
          return rows_of(x, tile).slice(3, tile.columns.begin, tile.columns.end);
        };
        tile.causal ? within(bias).triu_(1) : within(bias).zero_();
        if (!tile.ends.empty()) within(bias).masked_fill_(outside(tile), kNever);
        if (call_.dropout > 0) within(kept.back()).copy_(kept_in(source, tile));
      }
      biases.push_back(mask_.defined() ? bias + as_bias(mask_.index_select(3, source.columns))
                                       : bias);
    }
    const AttentionTile all{query_, at::cat(keys, 2),   at::cat(values, 2), *call_.scale,
                            false,  at::cat(biases, 3), at::cat(kept, 3)};
    const at::Tensor scores = attention_scores(all);
    const at::Tensor shift = finite(merged(scores.detach().logsumexp(3), Op::Max));
    const at::Tensor weights = (scores - shift.unsqueeze(3)).exp();
    return normalized(weighted_values(all, weights), weights.sum(3)).first.to(query_.dtype());
  }

 private:
  static at::Tensor finite(const at::Tensor& x) { return x.masked_fill(x == kNever, 0); }
  static at::Tensor rows_of(const at::Tensor& x, const Tile& tile) {
    return x.slice(2, tile.rows.begin, tile.rows.end);
  }
  static at::Tensor mask_rows(const at::Tensor& x, const Tile& tile) {
    return x.size(2) == 1 ? x : rows_of(x, tile);
  }
  [[nodiscard]] at::Tensor mask_columns(const Source& source, const Tile& tile) const {
    const at::Tensor columns = columns_of(source, tile);
    return mask_.size(3) == 1 ? at::zeros_like(columns) : columns;
  }
  static at::Tensor columns_of(const Source& source, const Tile& tile) {
    return source.columns.slice(0, tile.columns.begin, tile.columns.end);
  }

  [[nodiscard]] at::Tensor merged(at::Tensor x, Op op) const {
    for (const Link& link : call_.merging) x = all_reduce(link, x, op, Grad::Local);
    return x;
  }

  // Sums the weighted values and the weights over all ranks. Returns their quotient, and the sum of
  // the weights.
  [[nodiscard]] std::pair<at::Tensor, at::Tensor> normalized(const at::Tensor& values,
                                                             const at::Tensor& weights) const {
    const at::Tensor both = merged(at::cat({values, weights.unsqueeze(3)}, 3), Op::Sum);
    const at::Tensor total = both.slice(3, -1);
    return {both.slice(3, 0, -1) / total.masked_fill(total == 0, 1), total.squeeze(3)};
  }

  void fill(Source& source, KeysAndValues block) const {
    source.block = std::move(block);
    if (!mask_.defined() && call_.dropout == 0) return;
    Sizes columns;
    for (const Span& span : *source.positions) {
      for (int64_t i = span.begin; i < span.end; ++i) columns.push_back(i);
    }
    source.columns = on_device_of(query_, columns);
  }

  void start(std::optional<Pending>& pending, Call call) const {
    pending.emplace(call_.neighbours.link.group, std::move(call), !query_.is_cpu());
  }

  // A block travels while the one before it is used. The ranks meet in every round, so each spreads
  // its own keys' tiles over the rounds, to have an equal part of its work in each.
  void go_round(c10::function_ref<void(const Source&, const Tile&)> on_tile,
                c10::function_ref<void(size_t)> after_round = nullptr) {
    const auto cost_of = [](const Source& source) {
      double cost = 0;
      for (const Tile& tile : source.tiles) cost += static_cast<double>(tile.cost());
      return cost;
    };
    double share = 0;
    for (const Source& source : sources_) share += cost_of(source);
    const size_t rounds = ring_.rounds.size();
    share /= static_cast<double>(std::max<size_t>(rounds, 1));
    auto own = sources_[0].tiles.begin();
    std::array<std::optional<Pending>, 2> arriving;
    const auto ask_for = [&](size_t round) {
      if (round < rounds)
        start(arriving[round % 2], passing_on(call_.neighbours, ring_.rounds[round], own_));
    };
    ask_for(0);
    double spare = 0;
    for (size_t round = 0; round < rounds; ++round) {
      ask_for(round + 1);
      Source& source = sources_[round + 1];
      spare += share - cost_of(source);
      for (; own != sources_[0].tiles.end() && 2 * spare >= static_cast<double>(own->cost());
           ++own) {
        on_tile(sources_[0], *own);
        spare -= static_cast<double>(own->cost());
      }
      fill(source, own_.unpacked(arriving[round % 2]->wait().tensor, count_of(*source.positions)));
      arriving[round % 2].reset();
      for (const Tile& tile : source.tiles) on_tile(source, tile);
      source.block = {};
      if (after_round) after_round(round);
    }
    for (; own != sources_[0].tiles.end(); ++own) on_tile(sources_[0], *own);
  }

  [[nodiscard]] at::Tensor as_bias(const at::Tensor& mask) const {
    if (mask.is_floating_point()) return mask.to(wide_.dtype());
    return at::full(mask.sizes(), kNever, wide_).masked_fill_(mask, 0);
  }

  [[nodiscard]] at::Tensor outside(const Tile& tile) const {
    const at::Tensor columns = at::arange(tile.columns.length(), wide_.dtype(at::kLong));
    return (columns < on_device_of(query_, tile.begins).unsqueeze(1)) |
           (columns >= on_device_of(query_, tile.ends).unsqueeze(1));
  }

  [[nodiscard]] at::Tensor kept_in(const Source& source, const Tile& tile) const {
    const at::Tensor rows = seed_.slice(0, 1).view(query_.sizes().slice(0, 3));
    const at::Tensor kept = keyed_draws(seed_[0], rows_of(rows, tile), columns_of(source, tile),
                                        at::kBool, 1 - call_.dropout)
                                .to(wide_);
    return call_.dropout < 1 ? kept.div_(1 - call_.dropout) : kept;
  }

  [[nodiscard]] AttentionTile operands_of(const Source& source, const Tile& tile) const {
    const KeysAndValues block = source.block.rows(tile.columns);
    AttentionTile operands{rows_of(query_, tile), block.key, block.value, *call_.scale,
                           tile.causal};
    if (mask_.defined()) {
      operands.bias = as_bias(mask_rows(mask_, tile).index_select(3, mask_columns(source, tile)));
    } else if (!tile.ends.empty()) {
      operands.bias = as_bias(~outside(tile)).unsqueeze(0).unsqueeze(0);
    }
    if (call_.dropout > 0) operands.kept = kept_in(source, tile);
    operands.is_fused = is_fused_;
    return operands;
  }

  const RingCall& call_;
  const Ring& ring_;
  at::Tensor query_;
  KeysAndValues own_;
  at::Tensor mask_;  // only where all keys are visible otherwise
  at::Tensor seed_;
  at::TensorOptions wide_;
  bool is_fused_;
  std::vector<Source> sources_;  // this rank's own keys, and then one for each round
};

}  // namespace

Tensors ring_forward(const RingCall& call, const Tensors& inputs, const at::Tensor& seed) {
  const at::NoGradGuard below_autograd;
  // Ranks that disagree on the call would run different numbers of rounds, so compare headers
  // before the first.
  if (const GroupPtr& group = call.neighbours.link.group) {
    Call headers = exchange_with(call.neighbours, at::empty({0}, at::kByte), {}, {});
    headers.on_host = true;
    collective(group, std::move(headers));
  }
  return RingPass(call, inputs, seed).forward();
}

Tensors ring_backward(const RingCall& call, const Tensors& inputs, const at::Tensor& seed,
                      const Tensors& results, const at::Tensor& grad) {
  return RingPass(call, inputs, seed).backward(grad, results[0], results[1]);
}

Tensors differentiable_ring_backward(const RingCall& call, const Tensors& inputs,
                                     const at::Tensor& seed, const at::Tensor& grad) {
  refuse_tracers("the second derivative of attention over a sharded sequence");
  const auto forward = [&](const Tensors& each) {
    return RingPass(call, each, seed).in_plain_operations();
  };
  return gradients_through(forward, inputs, grad);
}

}  // namespace anyshard
