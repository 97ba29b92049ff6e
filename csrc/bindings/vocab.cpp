// The parts of anyshard.vocab that communicate.
#include "autograd/collectives.h"
#include "autograd/divergence.h"
#include "autograd/head.h"
#include "bindings/bindings.h"
#include "kernels/indices.h"

namespace anyshard::bindings {
namespace {

// The fields of RowQuery: (index, class_weight, start, softcap, scale, entropy, skip_ignored).
using GivenRows =
    std::tuple<at::Tensor, std::optional<at::Tensor>, int64_t, double, double, bool, bool>;

RowQuery rows_from(const GivenRows& given) {
  const auto& [index, class_weight, start, softcap, scale, entropy, skip_ignored] = given;
  return {index,
          class_weight.value_or(at::Tensor()),
          start,
          {0, softcap, scale, entropy, skip_ignored}};
}

// Binds `function(link, ...)`, to run without the GIL.
template <class Result, class... Arguments>
void bind_linked(py::module_& module, const char* name,
                 Result (*function)(const Link&, Arguments...)) {
  module.def(name, [function](const GivenLink& given, Arguments... arguments) {
    const Link link = link_from(given);
    const py::gil_scoped_release without_gil;
    return function(link, arguments...);
  });
}

// Along dimension 0, for a loss that all ranks compute.
Result vocab_collective(const Link& link, Collective which, const at::Tensor& x,
                        const std::optional<Sizes>& sizes) {
  Call call = link.call();
  std::tie(call.collective, call.x, call.sizes) = std::tie(which, x, sizes);
  if (which != Collective::SumGrad) call.grad = Grad::Local;
  return collective(link.group, std::move(call));
}

}  // namespace

void bind_vocab(py::module_& module) {
  using Tensor = const at::Tensor&;
  using Bias = const std::optional<at::Tensor>&;
  bind_linked(
      module, "discover_sizes", +[](const Link& link, int64_t length) {
        Call call = link.call();
        call.x = at::empty({length, 0}, at::kByte);  // a header and no payload
        call.on_host = true;
        return collective(link.group, std::move(call)).sizes;
      });
  bind_linked(
      module, "linked_all_reduce",
      +[](const Link& link, Tensor x) { return all_reduce(link, x, Op::Sum, Grad::Local); });
  bind_linked(
      module, "linked_sum_grad", +[](const Link& link, Tensor x) {
        return vocab_collective(link, Collective::SumGrad, x, std::nullopt).tensor;
      });
  bind_linked(
      module, "linked_all_gather",
      +[](const Link& link, Tensor x, const std::optional<Sizes>& sizes) {
        const Result result = vocab_collective(link, Collective::AllGather, x, sizes);
        return std::pair(result.tensor, result.sizes);
      });
  bind_linked(
      module, "log_probs", +[](const Link& link, Tensor logits, const GivenRows& rows) {
        return log_probs(link, logits, rows_from(rows)).all();
      });
  bind_linked(
      module, "head_log_probs",
      +[](const Link& link, Tensor input, Tensor weight, Bias bias, const GivenRows& rows) {
        return head_log_probs(link, {input, weight, bias.value_or(at::Tensor()), rows_from(rows)})
            .all();
      });
  bind_linked(
      module, "head_total",
      +[](const Link& link, Tensor input, Tensor weight, Bias bias, const GivenRows& rows,
          const Tensors& factors) {
        return head_total(link, {input, weight, bias.value_or(at::Tensor()), rows_from(rows)},
                          factors);
      });
  bind_linked(module, "kl_divergence", kl_divergence);
  module.def("checked_index", [](py::handle group, Tensor index, int64_t classes,
                                 std::optional<int64_t> ignored, const std::string& what) {
    const GroupPtr found = group_from(group);
    const py::gil_scoped_release without_gil;
    return checked_index(found, index, classes, ignored, what);
  });
}

}  // namespace anyshard::bindings
