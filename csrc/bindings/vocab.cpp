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
    std::tuple<at::Tensor, std::optional<at::Tensor>, c10::SymInt, double, double, bool, bool>;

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

}  // namespace

void bind_vocab(py::module_& module) {
  using Tensor = const at::Tensor&;
  using Bias = const std::optional<at::Tensor>&;
  bind_linked(
      module, "discover_sizes", +[](const Link& link, int64_t length) {
        if (is_traced() && link.group->size() == 1) return Sizes{length};
        if (is_traced_without_data()) refuse_tracers("a call that discovers its sizes");
        const Untraced untraced;
        Call call = link.call();
        call.x = at::empty({length, 0}, at::kByte);  // a header and no payload
        call.on_host = true;
        return collective(link.group, std::move(call)).sizes;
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
  module.def("checked_index", [](py::handle group, Tensor index, const c10::SymInt& length,
                                 const std::optional<c10::SymInt>& ignored, const std::string& what,
                                 const std::string& range) {
    const GroupPtr found = group_from(group);
    const py::gil_scoped_release without_gil;
    return checked_index(found, index, length, ignored, what, range);
  });
}

}  // namespace anyshard::bindings
