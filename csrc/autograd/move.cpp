#include "autograd/move.h"

#include "autograd/collectives.h"
#include "kernels/plan.h"
#include "layout/encoding.h"

namespace anyshard {
namespace {

// A plan lists its peers by their place in the mesh, and a collective by their rank in the group.
std::shared_ptr<const Plan> in_order_of_group(const PlannedMove& move) {
  const Sizes& ranks = move.neighbours.ranks;
  if (std::ranges::is_sorted(ranks)) return move.plan;
  const auto sorted = std::make_shared<Plan>(*move.plan);
  const auto rank_of = [&](const Transfer& each) { return std::ranges::find(ranks, each.peer); };
  std::ranges::stable_sort(sorted->sends, {}, rank_of);
  std::ranges::stable_sort(sorted->receives, {}, rank_of);
  return sorted;
}

std::map<int64_t, int64_t> sizes_for_others(const std::vector<Transfer>& transfers, int64_t rank) {
  std::map<int64_t, int64_t> sizes;
  for (const Transfer& each : transfers) {
    if (each.peer != rank) sizes[each.peer] = each.size;
  }
  return sizes;
}

at::Tensor run_move(const at::Tensor& piece, const PlannedMove& move) {
  const at::NoGradGuard below_autograd;
  const std::shared_ptr<const Plan> plan = in_order_of_group(move);
  if (piece.is_meta()) return piece.new_empty(plan->to_shape);
  if (!move.neighbours.link.group) {
    return unpack(*plan, piece, pack(*plan, piece), room_for(*plan, piece));
  }
  Call call = exchange_with(move.neighbours, {}, sizes_for_others(plan->sends, plan->rank),
                            sizes_for_others(plan->receives, plan->rank));
  at::Tensor room;
  try {
    call.x = pack(*plan, piece);
    room = room_for(*plan, piece);
  } catch (...) {  // out of memory, most likely, and the other ranks must not wait
    call.problem = std::current_exception();
  }
  return unpack(*plan, piece, collective(move.neighbours.link.group, std::move(call)).tensor, room);
}

Values after_move(Values arguments, const PlannedMove& move) {
  arguments.emplace_back(move.plan ? c10::IValue(encoded_plan(*move.plan)) : c10::IValue());
  return move.neighbours.after(std::move(arguments));
}

// The operator takes a tensor and a shape, then the move, and then the move of the gradient.
constexpr int64_t kMoveAt = 2, kAdjointAt = kMoveAt + 1 + Neighbours::kValues;

PlannedMove move_of(const Values& arguments) {
  return {decoded_plan<Plan>(arguments[kMoveAt].toIntVector()),
          Neighbours::of_operator(std::span(arguments).subspan(kMoveAt + 1))};
}

const Operator& move_operator();

// It passes the plans on unread, since their numbers may be symbols.
Values differentiable_move(const Values& arguments) {
  Values results = move_operator().below_autograd(arguments);
  const at::Tensor& piece = arguments[0].toTensor();
  if (!wants_grad(piece)) return results;
  Values back = arguments;
  back[0] = {};
  back[1] = piece.sym_sizes().vec();
  std::rotate(back.begin() + kMoveAt, back.begin() + kAdjointAt, back.end());
  const auto backward = [back](const Tensors& grads, const Tensors& /*saved*/) {
    TORCH_CHECK(!back[kMoveAt].isNone(),
                "this graph was traced for a tensor that needs no gradient");
    Values given = back;
    given[0] = grads[0];
    return tensors_of(move_operator()(std::move(given)));
  };
  record(piece, results[0].toTensor(), {"anyshard::planned_move_backward", backward});
  return results;
}

const Operator& move_operator() {
  static const Operator instance(
      text("planned_move(Tensor x, SymInt[] shape, SymInt[] plan, ", Neighbours::schema(),
           ", SymInt[]? plan_back, ", Neighbours::schema("_back"), ") -> Tensor"),
      [](const Values& v) { return Values{run_move(v[0].toTensor(), move_of(v))}; },
      differentiable_move);
  return instance;
}

}  // namespace

at::Tensor planned_move(const at::Tensor& piece, const PlannedMove& forward,
                        const PlannedMove& adjoint) {
  if (is_traced()) {
    const Values own = after_move({piece, forward.plan->to_shape}, forward);
    return move_operator()(after_move(own, adjoint))[0].toTensor();
  }
  at::Tensor result = run_move(piece, forward);
  if (!wants_grad(piece)) return result;
  std::array moves{adjoint, forward};
  for (PlannedMove& each : moves) {  // backward compares the origin of its own pass
    Origin& origin = each.neighbours.link.origin;
    origin = {.digest = origin.digest != 0 ? 1U : 0U};
  }
  const auto backward = [moves](const Tensors& grads, const Tensors& /*saved*/) {
    TORCH_CHECK(moves[0].plan, "this graph was traced for a tensor that needs no gradient");
    return Tensors{planned_move(grads[0], moves[0], moves[1])};
  };
  record(piece, result, {"anyshard::planned_move_backward", backward});
  return result;
}

void define_move_operator() { move_operator(); }

}  // namespace anyshard
