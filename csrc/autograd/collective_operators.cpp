#include "autograd/collective_operators.h"

#include <map>

#include "autograd/collectives.h"
#include "comm/handshake/agreement.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

// A graph is fixed when it is traced, so each call in it says whether it will have a backward.
enum class Phase : uint8_t { kNoBackward, kForward, kBackward };

constexpr const char* kCollectiveSchema =
    "Tensor x, SymInt[] shape, int dim, int cat_dim, int root, SymInt[]? sizes, "
    "SymInt[]? recv_sizes, str op, str? grad, int phase, bool trusted";
constexpr size_t kPhaseAt = 9;

Values values_of(const SymCall& call, Phase phase) {
  const c10::IValue grad = call.grad == Grad::Unsaid ? c10::IValue() : grad_name(call.grad);
  return {call.x,      call.shape,      call.dim,         call.cat_dim, call.root,
          call.sizes,  call.recv_sizes, op_name(call.op), grad,         static_cast<int64_t>(phase),
          call.trusted};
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
          values[8].isNone() ? Grad::Unsaid : grad_named(values[8].toStringRef()),
          values[kPhaseAt + 1].toBool()};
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
  // The executor's sum_grad exchanges nothing in forward. A compiler that derives the backward
  // itself gets a plain copy, which it can drop or recompute.
  const bool is_copy = which == Collective::SumGrad && values[kPhaseAt + 1].toBool() &&
                       has_mode(c10::impl::TorchDispatchModeKey::FUNCTIONAL);
  at::Tensor result = is_copy
                          ? x.detach().clone(at::MemoryFormat::Contiguous)
                          : collective_operators().at(which).below_autograd(values)[0].toTensor();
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

std::optional<SymSizes> symbolic(const std::optional<Sizes>& sizes) {
  return sizes ? std::optional(SymSizes(sizes->begin(), sizes->end())) : std::nullopt;
}

SymSizes chunks_of(const c10::SymInt& length, int64_t ranks) {
  const c10::SymInt step = (length + ranks - 1) / ranks;
  SymSizes sizes;
  for (int64_t rank = 0; rank < ranks; ++rank)
    sizes.push_back(step.min(length - (step * rank)).max(0));
  return sizes;
}

// Adds up every `step`th entry of `sizes`, starting at `first`.
c10::SymInt total_of(const SymSizes& sizes, size_t first = 0, size_t step = 1) {
  c10::SymInt total = 0;
  for (size_t i = first; i < sizes.size(); i += step) {
    TORCH_SYM_CHECK(sizes[i].sym_ge(0), "sizes must not be negative");
    total += sizes[i];
  }
  return total;
}

// Makes the call once, unseen by the tracer, to learn its lengths.
Result rehearsed(const Link& link, const SymCall& call) {
  if (is_traced_without_data()) refuse_tracers("a collective that discovers its sizes");
  const Untraced untraced;
  const at::NoGradGuard no_history;
  return collective(link.group, call.concrete(link));
}

void complete(const Link& link, SymCall& call) {
  using enum Collective;
  const Collective which = call.collective;
  const int64_t rank = link.group->rank(), ranks = link.group->size();
  call.shape = call.x.sym_sizes().vec();
  if (which == AllReduce || which == Broadcast || which == SumGrad) return;
  const bool gathers = which == AllGather || which == Gather;
  if (gathers ? !call.sizes : which == AllToAll && !call.recv_sizes) {
    const Result result = rehearsed(link, call);
    gathers ? call.sizes = symbolic(result.sizes) : call.recv_sizes = symbolic(result.recv_sizes);
  }
  if (gathers && call.shape.empty()) call.shape = {1};
  call.dim = wrap_dim(call.dim, std::ssize(call.shape));
  call.cat_dim = wrap_dim(call.cat_dim, std::ssize(call.shape));
  if (!call.sizes) call.sizes = chunks_of(call.shape[call.dim], ranks);
  const c10::SymInt whole = total_of(*call.sizes);
  call.shape[call.dim] = gathers ? whole : total_of(*call.sizes, rank, ranks);
  if (which == Gather && rank != call.root) call.shape[call.dim] = 0;
  if (which == AllToAll) call.shape[call.cat_dim] = total_of(*call.recv_sizes);
}

}  // namespace

SymCall SymCall::of(const Call& call) {
  return {call.collective,
          call.x,
          {},
          call.dim,
          call.cat_dim.value_or(call.dim),
          call.root,
          symbolic(call.sizes),
          symbolic(call.recv_sizes),
          call.op,
          call.grad,
          call.trusted};
}

at::Tensor call_operator(const Link& link, SymCall& call) {
  if (!call.x.defined()) refuse_tracers("a collective of None or of a nest");
  if (tracers_keys().has(c10::DispatchKey::Tracer))
    refuse_tracers("a collective in torch.jit.trace");
  complete(link, call);
  const Operator& collective = collective_operators().at(call.collective);
  return collective(link.after(values_of(call, Phase::kNoBackward)))[0].toTensor();
}

Tensors all_gather_list_by_operator(const Link& link, const SymCall& call) {
  if (!call.x.defined()) refuse_tracers("a collective of None");
  Tensors list = rehearsed(link, call).list;
  Sizes counts;
  for (const at::Tensor& each : list) counts.push_back(each.numel());
  SymCall flat{.x = call.x.reshape(-1), .sizes = symbolic(counts), .grad = call.grad};
  const Tensors parts = call_operator(link, flat).split_with_sizes(counts);
  for (size_t i = 0; i < list.size(); ++i) list[i] = parts[i].view(list[i].sizes()).clone();
  return list;
}

Call SymCall::concrete(const Link& link) const {
  const auto real = [](const std::optional<SymSizes>& lengths) {
    return lengths ? std::optional(C10_AS_INTARRAYREF_SLOW(*lengths).vec()) : std::nullopt;
  };
  Call call = link.call();
  std::tie(call.collective, call.x, call.op, call.grad) = std::tie(collective, x, op, grad);
  std::tie(call.dim, call.cat_dim, call.root) = std::tie(dim, cat_dim, root);
  call.trusted = trusted;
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
