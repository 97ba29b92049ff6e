#include "autograd/loss_rows.h"

#include <ATen/ATen.h>

#include "autograd/collectives.h"
#include "kernels/indices.h"
#include "kernels/row_totals.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

at::Tensor factors_of(const RowQuery& rows, const Tensors& kept, const Tensors& grads) {
  return row_factors(rows.index, kept, grads, rows.class_weight.defined(), rows.settings);
}

// The gradient of the logits with a history, for a second derivative. `log_sum` was computed
// without a history, so it takes that of `lse`, which differs from it by a constant.
at::Tensor differentiable_logits_gradient(const GroupPtr& group, const at::Tensor& logits,
                                          const RowQuery& rows, Tensors kept, const at::Tensor& lse,
                                          const Tensors& grads) {
  kept[2] = kept[2] + (lse - lse.detach());
  // Every rank has the same factors and applies them to its own classes, so the factors' gradient
  // is summed over the ranks. The row's maximum counts as a constant.
  const at::Tensor factors = factors_of(rows, kept, grads);
  const Call shared{
      .collective = Collective::SumGrad, .x = factors.slice(1, kOfExp), .trusted = true};
  return row_gradient(logits, rows.index, rows.class_weight, rows.options(),
                      at::cat({kept[1].unsqueeze(1), collective(group, shared).tensor}, 1));
}

const Operator& gradient_operator() {
  static const Operator instance(
      text("log_probs_gradient(Tensor logits, Tensor[] kept, Tensor[] grads, ", RowQuery::kSchema,
           ") -> Tensor"),
      [](const Values& v) {
        return Values{logits_gradient(v[0].toTensor(), RowQuery::of_operator(v, 3),
                                      v[1].toTensorVector(), v[2].toTensorVector(), false)
                          .contiguous()};
      });
  return instance;
}

const Operator& log_probs_operator() {
  const auto values_of = [](const LogProbs& results) {
    Values values;
    for (const at::Tensor& result : results.all()) values.emplace_back(result.contiguous());
    return values;
  };
  static const Operator instance(
      text("log_probs(Tensor logits, ", RowQuery::kSchema, ", ", Link::kSchema, ") -> (",
           LogProbs::kSchema, ")"),
      [=](const Values& v) {
        const Link link = Link::of_operator(v);
        const at::Tensor& logits = v[0].toTensor();
        bool needs_grad = false;
        return values_of(exchange_stats(link.group, link.call(), logits,
                                        RowQuery::of_operator(v, 1), needs_grad));
      },
      [=](const Values& v) {
        return values_of(
            log_probs(Link::of_operator(v), v[0].toTensor(), RowQuery::of_operator(v, 1)));
      });
  return instance;
}

const Operator& checked_index_operator() {
  static const Operator instance(
      "checked_index(Tensor index, SymInt length, SymInt? ignored, str what, str range, str group) "
      "-> Tensor",
      [](const Values& v) {
        return Values{checked_index(group_named(v[5].toStringRef()), v[0].toTensor(), v[1].toInt(),
                                    v[2].toOptional<int64_t>(), v[3].toStringRef(),
                                    v[4].toStringRef())
                          .clone(at::MemoryFormat::Contiguous)};
      });
  return instance;
}

}  // namespace

RowQuery RowQuery::of_operator(const Values& arguments, size_t first) {
  const auto v = std::span(arguments).subspan(first);
  return {v[0].toTensor(),
          optional_tensor(v[1]),
          v[2].toSymInt(),
          {0, v[3].toDouble(), v[4].toDouble(), v[5].toBool(), v[6].toBool()}};
}

RowOptions RowQuery::options() const {
  RowOptions options = settings;
  options.start = start.expect_int();
  return options;
}

Values RowQuery::after(Values arguments) const {
  arguments.insert(arguments.end(), {index, optional_value(class_weight), start, settings.softcap,
                                     settings.scale, settings.entropy, settings.skip_ignored});
  return arguments;
}

RowQuery RowQuery::with(at::Tensor new_index, at::Tensor new_class_weight) const {
  return {std::move(new_index), std::move(new_class_weight), start, settings};
}

LogProbs LogProbs::of(std::span<const at::Tensor> all) {
  return {all[0], all[1], all[2], all[3], all[4], all[5], all[6]};
}

at::Tensor logits_gradient(const at::Tensor& logits, const RowQuery& rows, const Tensors& kept,
                           const Tensors& grads, bool in_place) {
  return row_gradient(logits, rows.index, rows.class_weight, rows.options(),
                      factors_of(rows, kept, grads), in_place);
}

at::Tensor gather_stats(const GroupPtr& group, Call meeting,
                        c10::function_ref<at::Tensor()> own_stats, bool& needs_grad) {
  meeting.collective = Collective::AllGather;
  meeting.sizes = Sizes(group->size(), 1);
  try {
    const at::NoGradGuard below_autograd;
    meeting.x = own_stats().unsqueeze(0);
  } catch (...) {
    meeting.problem = std::current_exception();
  }
  // `requires_grad` here only tells the other ranks, through the header, that this rank needs a
  // gradient. The gathered statistics keep no history.
  if (needs_grad && !meeting.problem) meeting.x = meeting.x.detach().requires_grad_();
  const Result gathered = collective(group, std::move(meeting));
  needs_grad = gathered.needs_grad && at::GradMode::is_enabled();
  return gathered.tensor.detach();
}

LogProbs exchange_stats(const GroupPtr& group, Call meeting, const at::Tensor& logits,
                        const RowQuery& rows, bool& needs_grad) {
  const auto own = [&] { return row_stats(logits, rows.index, rows.class_weight, rows.options()); };
  return LogProbs::of(row_totals(gather_stats(group, std::move(meeting), own, needs_grad),
                                 rows.index, rows.class_weight.defined(), rows.settings));
}

LogProbs log_probs(const Link& link, const at::Tensor& logits, const RowQuery& rows) {
  bool needs_grad = wants_grad(logits);
  LogProbs result =
      link.uses_operators()
          ? LogProbs::of(
                tensors_of(log_probs_operator().below_autograd(link.after(rows.after({logits})))))
          : exchange_stats(link.group, link.call(), logits, rows, needs_grad);
  if (!needs_grad) return result;
  const auto backward = [group = link.group, bare = rows.with({}, {})](const Tensors& grads,
                                                                       const Tensors& saved) {
    const RowQuery rows = bare.with(saved[1], saved[2]);
    const Tensors kept(saved.begin() + 4, saved.end());
    if (at::GradMode::is_enabled()) {
      return Tensors{differentiable_logits_gradient(group, saved[0], rows, kept, saved[3], grads)};
    }
    return tensors_of(gradient_operator()(rows.after({saved[0], kept, grads})));
  };
  Tensors saved = result.kept();
  saved.insert(saved.begin(), {logits, rows.index, rows.class_weight, result.lse});
  record(logits, result.differentiable(),
         {"anyshard::log_probs_backward", backward, std::move(saved)});
  return result;
}

at::Tensor checked_index(const GroupPtr& group, const at::Tensor& index, const c10::SymInt& length,
                         const std::optional<c10::SymInt>& ignored, const std::string& what,
                         const std::string& range) {
  if (is_traced())
    return checked_index_operator()({index, length, ignored, what, range, group->name})[0]
        .toTensor();
  try {
    const auto skipped = ignored ? std::optional(ignored->expect_int()) : std::nullopt;
    check_range(index, length.expect_int(), skipped, what, range, may_read(index));
  } catch (...) {
    if (!group->is_real) throw;
    collective(
        group,
        {.collective = Collective::AllReduce, .x = index, .problem = std::current_exception()});
  }
  return index;
}

void define_loss_operators() {
  gradient_operator();
  log_probs_operator();
  checked_index_operator();
}

}  // namespace anyshard
