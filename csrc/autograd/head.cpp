#include "autograd/head.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include "autograd/head_chunks.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

constexpr size_t kHeadValues = 3 + RowQuery::kValues;

std::string head_schema() {
  return text("Tensor input, Tensor weight, Tensor? bias, ", RowQuery::kSchema);
}

Head head_of(const Values& v) {
  return {v[0].toTensor(), v[1].toTensor(), optional_tensor(v[2]), RowQuery::of_operator(v, 3)};
}

Values head_values(const Head& head, std::initializer_list<c10::IValue> more) {
  Values values = head.rows.after({head.input, head.weight, optional_value(head.bias)});
  values.insert(values.end(), more);
  return values;
}

Needs needs_of(const Head& head) {
  return {wants_grad(head.input), wants_grad(head.weight), wants_grad(head.bias)};
}

Needs needs_of(const c10::IValue& value) {
  const c10::List<bool> list = value.toBoolList();
  return {list[0], list[1], list[2]};
}

const Operator& head_gradients_operator() {
  static const Operator instance(
      text("head_gradients(", head_schema(),
           ", Tensor[] kept, Tensor[] seeds, bool[] needs) -> (Tensor, Tensor, Tensor)"),
      [](const Values& v) {
        const Head head = head_of(v);
        const auto rest = std::span(v).subspan(kHeadValues);
        return with_empties(chunked_gradients(head, rest[0].toTensorVector(),
                                              rest[1].toTensorVector(), needs_of(rest[2])),
                            head.input);
      });
  return instance;
}

void record_head(const Link& link, const Head& head, const LogProbs& results);

// The operator that both head_log_probs and head_total call in forward.
const Operator& head_chunks_operator() {
  static const Operator instance(
      text("head_chunks(", head_schema(), ", Tensor[] seeds, bool[] needs, ", Link::kSchema,
           ") -> (", LogProbs::kSchema, ", Tensor, Tensor, Tensor)"),
      [](const Values& v) {
        const Head head = head_of(v);
        const auto [results, gradients] =
            chunked_log_probs(Link::of_operator(v), head, v[kHeadValues].toTensorVector(),
                              needs_of(v[kHeadValues + 1]));
        Tensors all = results.all();
        all.insert(all.end(), gradients.begin(), gradients.end());
        return with_empties(all, head.input);
      },
      [](const Values& v) {
        Values results = head_chunks_operator().below_autograd(v);
        record_head(Link::of_operator(v), head_of(v), LogProbs::of(tensors_of(results)));
        return results;
      });
  return instance;
}

std::pair<LogProbs, Tensors> head_forward(const Link& link, const Head& head, const Tensors& seeds,
                                          Needs needs) {
  if (!link.uses_operators()) return chunked_log_probs(link, head, seeds, needs);
  const Values values =
      head_chunks_operator().below_autograd(link.after(head_values(head, {seeds, needs})));
  return {LogProbs::of(tensors_of(values)), without_empties(values, needs)};
}

// The gradients with a history of their own, for a second derivative. This keeps all the logits in
// memory.
Tensors differentiable_head_gradients(const Link& link, const Head& head, const Tensors& seeds,
                                      Needs needs) {
  // With tied weights, one of these tensors may be computed from another. Differentiating with
  // respect to views of them keeps their gradients separate.
  Tensors own{head.input, head.weight, head.bias};
  Tensors wanted;
  for (size_t i = 0; i < own.size(); ++i) {
    if (needs[i]) wanted.push_back(own[i] = own[i].view_as(own[i]));
  }
  const LogProbs results = log_probs(link, at::linear(own[0], own[1], own[2]), head.rows);
  const Tensors found =
      torch::autograd::grad(results.differentiable(), wanted, seeds, true, /*create_graph=*/true);
  for (size_t i = 0, next = 0; i < own.size(); ++i)
    own[i] = needs[i] ? found[next++] : at::Tensor();
  return own;
}

// The head's backward, from the gradients of its differentiable results.
struct HeadAdjoint {
  Link link;
  RowQuery bare_rows;
  Needs needs;

  HeadAdjoint(Link link, const Head& head)
      : link(std::move(link)), bare_rows(head.rows.with({}, {})), needs(needs_of(head)) {}

  static Tensors to_save(const Head& head, const LogProbs& results) {
    Tensors saved = results.kept();
    saved.insert(saved.begin(),
                 {head.input, head.weight, head.bias, head.rows.index, head.rows.class_weight});
    return saved;
  }

  Tensors operator()(const Tensors& seeds, const Tensors& saved) const {
    const Head head{saved[0], saved[1], saved[2], bare_rows.with(saved[3], saved[4])};
    if (at::GradMode::is_enabled()) return differentiable_head_gradients(link, head, seeds, needs);
    const Tensors kept(saved.begin() + 5, saved.begin() + 9);
    return without_empties(head_gradients_operator()(head_values(head, {kept, seeds, needs})),
                           needs);
  }
};

void record_head(const Link& link, const Head& head, const LogProbs& results) {
  if (needs_of(head) == Needs{}) return;
  record({head.input, head.weight, head.bias}, results.differentiable(),
         {"anyshard::head_log_probs_backward", HeadAdjoint(link, head),
          HeadAdjoint::to_save(head, results)});
}

Tensors seeds_of(const at::Tensor& of_picked, const at::Tensor& of_weighted) {
  const at::Tensor zeros = at::zeros_like(of_picked);
  return {of_picked.unsqueeze(1), zeros, zeros, of_weighted};
}

}  // namespace

LogProbs head_log_probs(const Link& link, const Head& head) {
  LogProbs results = head_forward(link, head, {}, {}).first;
  record_head(link, head, results);
  return results;
}

at::Tensor head_total(const Link& link, const Head& head, const Tensors& factors) {
  // Float16 gradients are not computed during forward: they would underflow, since GradScaler's
  // factor is not known yet.
  const Needs ahead = head.weight.scalar_type() == at::kHalf ? Needs{} : needs_of(head);
  auto [results, gradients] = head_forward(link, head, seeds_of(factors[0], factors[1]), ahead);
  const at::Tensor terms = results.picked.squeeze(1) * factors[0] + results.weighted * factors[1];
  at::Tensor total = terms.masked_fill(head.rows.index.squeeze(1) < 0, 0).sum();
  if (needs_of(head) == Needs{}) return total;

  const auto ready = std::make_shared<Tensors>(ahead == Needs{} ? Tensors() : std::move(gradients));
  const auto backward = [ready, again = HeadAdjoint(link, head)](const Tensors& grads,
                                                                 const Tensors& saved) {
    // A compiled backward may not modify tensors that forward saved, so it copies the gradients. An
    // eager one gives them away without a copy, and a second backward has to compute them again.
    const bool keeps = again.link.uses_operators();
    Tensors scaled = keeps ? *ready : std::exchange(*ready, {});
    if (scaled.empty() || at::GradMode::is_enabled()) {
      return again(seeds_of(saved[9] * grads[0], saved[10] * grads[0]), saved);
    }
    for (at::Tensor& g : scaled) {
      if (g.defined()) g = keeps ? g * grads[0] : g.mul_(grads[0]);
    }
    return scaled;
  };
  Tensors saved = HeadAdjoint::to_save(head, results);
  saved.insert(saved.end(), factors.begin(), factors.end());
  record({head.input, head.weight, head.bias}, total,
         {"anyshard::head_total_backward", backward, std::move(saved)});
  return total;
}

void define_head_operators() {
  head_chunks_operator();
  head_gradients_operator();
}

}  // namespace anyshard
