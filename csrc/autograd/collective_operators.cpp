#include "autograd/collective_operators.h"

#include <map>

#include "autograd/collectives.h"
#include "comm/agreement.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

// A graph is fixed when it is traced, so each call in it says whether it will have a backward.
enum class Phase : uint8_t { kNoBackward, kForward, kBackward };

constexpr const char* kCollectiveSchema =
    "Tensor x, SymInt[] shape, int dim, int cat_dim, int root, SymInt[]? sizes, "
    "SymInt[]? recv_sizes, str op, str? grad, int phase";
constexpr size_t kPhaseAt = 9;

Values values_of(const SymCall& call, Phase phase) {
  const c10::IValue grad = call.grad == Grad::Unsaid ? c10::IValue() : grad_name(call.grad);
  return {call.x,     call.shape,      call.dim,         call.cat_dim, call.root,
          call.sizes, call.recv_sizes, op_name(call.op), grad,         static_cast<int64_t>(phase)};
}

SymCall call_of(Collective collective, const Values& values) {
  const auto sizes = [&](size_t at) {
    return values[at].isNone() ? std::nullopt : std::optional(values[at].toSymIntVector());
  };
  return {collective,
          values[0].toTensor(),
          values[1].toSymIntVector(),
          values[2].toInt(),
          values[3].toInt(),
          values[4].toInt(),
          sizes(5),
          sizes(6),
          op_named(values[7].toStringRef()),
          values[8].isNone() ? Grad::Unsaid : grad_named(values[8].toStringRef())};
}

at::Tensor run_collective(Collective which, const Values& values) {
  const Link link = Link::of_operator(values);
  const auto phase = static_cast<Phase>(values[kPhaseAt].toInt());
  Call call{.collective = which, .x = values[0].toTensor()};
  try {
    call = call_of(which, values).concrete(link);
  } catch (...) {
    call.problem = std::current_exception();
  }
  call.has_backward = phase == Phase::kForward;
  if (phase == Phase::kBackward) {
    call.undoes = kSomeCall;
    call.trusted = which == Collective::Split;
  }
  const at::Tensor result = collective(link.group, std::move(call)).tensor;
  const at::ScalarType dtype = values[0].toTensor().scalar_type();
  const SymSizes shape = values[1].toSymIntVector();
  const auto name = [](at::ScalarType type) { return dtype_text(static_cast<int8_t>(type)); };
  TORCH_CHECK(result.sym_sizes().equals(shape) && result.scalar_type() == dtype,
              collective_name(which), " was compiled for a ", name(dtype), " result of shape ",
              c10::SymIntArrayRef(shape), ", but the other ranks make it ",
              name(result.scalar_type()), " ", result.sizes(),
              ". A rank with no data must pass None, or a tensor with the others' dtype and "
              "dimensions.");
  // An operator's result may not be its input.
  return which == Collective::SumGrad ? result.clone(at::MemoryFormat::Contiguous) : result;
}

std::map<Collective, Operator>& collective_operators() {
  static auto* const operators = new std::map<Collective, Operator>;
  return *operators;
}

at::Tensor differentiable_collective(Collective which, Values values) {
  const at::Tensor x = values[0].toTensor();
  if (wants_grad(x) && static_cast<Phase>(values[kPhaseAt].toInt()) == Phase::kNoBackward) {
    values[kPhaseAt] = static_cast<int64_t>(Phase::kForward);
  }
  at::Tensor result = collective_operators().at(which).below_autograd(values)[0].toTensor();
  if (wants_grad(x)) record_collective(Link::of_operator(values), call_of(which, values), result);
  return result;
}

const Operator& unsaid_gradient_operator() {
  static const Operator instance(
      "unsaid_gradient(Tensor g, SymInt[] shape, int collective) -> Tensor",
      [](const Values& v) {
        const at::Tensor& g = v[0].toTensor();
        if (g.any().item<bool>()) throw_unsaid_gradient(static_cast<Collective>(v[2].toInt()));
        return Values{g.new_zeros_symint(v[1].toSymIntVector())};
      },
      nullptr, /*waits=*/true);
  return instance;
}

}  // namespace

Call SymCall::concrete(const Link& link) const {
  const auto real = [](const std::optional<SymSizes>& lengths) {
    return lengths ? std::optional(C10_AS_INTARRAYREF_SLOW(*lengths).vec()) : std::nullopt;
  };
  Call call = link.call();
  std::tie(call.collective, call.x, call.op, call.grad) = std::tie(collective, x, op, grad);
  std::tie(call.dim, call.cat_dim, call.root) = std::tie(dim, cat_dim, root);
  call.sizes = real(sizes);
  call.recv_sizes = real(recv_sizes);
  return call;
}

at::Tensor call_operator_in_backward(const Link& link, const SymCall& call) {
  const Operator& collective = collective_operators().at(call.collective);
  return collective(link.after(values_of(call, Phase::kBackward)))[0].toTensor();
}

at::Tensor unsaid_gradient(const at::Tensor& g, const SymSizes& shape, Collective forward) {
  return unsaid_gradient_operator()({g, shape, static_cast<int64_t>(forward)})[0].toTensor();
}

void define_collective_operators() {
  using enum Collective;
  for (const Collective which : {AllGather, AllReduce, ReduceScatter, AllToAll, Scatter, Gather,
                                 Broadcast, Split, SumGrad}) {
    collective_operators().try_emplace(
        which,
        text(collective_name(which), "(", kCollectiveSchema, ", ", Link::kSchema, ") -> Tensor"),
        [which](const Values& values) { return Values{run_collective(which, values)}; },
        [which](const Values& values) { return Values{differentiable_collective(which, values)}; });
  }
  unsaid_gradient_operator();
}

}  // namespace anyshard
