#include "dispatch/operands.h"

#include "autograd/collectives.h"
#include "dispatch/executor.h"
#include "dispatch/labels.h"
#include "dispatch/origins.h"
#include "dispatch/writes.h"

namespace anyshard::dispatch {
namespace {

at::Tensor communicated(const GroupPtr& group, Call call) {
  check_dense(call.x, "an operand");
  call.origin = current_origin();
  const py::gil_scoped_release without_gil;
  return collective(group, call).tensor;
}

at::Tensor moved(const Operand& operand, const Step::Route& route) {
  if (route.is_all_reduce && !operand.tensor().is_sparse()) {
    return communicated(route.reducing[0], {.collective = Collective::AllReduce,
                                            .x = operand.tensor(),
                                            .op = route.op,
                                            .grad = Grad::Local});
  }
  return hooks().redistribute(operand.object, route.source, route.target).cast<at::Tensor>();
}

at::Tensor with_summed_gradient(at::Tensor piece, const Step::Route& route) {
  for (const GroupPtr& group : route.sharing) {
    piece = communicated(group, {.collective = Collective::SumGrad, .x = piece, .trusted = true});
  }
  return piece;
}

// Whether a cached all-reduce is out of date on any rank. One rank may have written to its term
// through to_local(), and all must then reduce again.
bool is_stale_anywhere(bool is_stale, const Step::Route& route) {
  if (!route.moves) return is_stale;
  const Origin origin = current_origin();
  const py::gil_scoped_release without_gil;
  for (const GroupPtr& group : route.reducing) {
    const Call call{
        .caller = "the use of a Partial", .origin = origin, .tally = is_stale ? 1U : 0U};
    is_stale = std::ranges::max(compare(group, call)) != 0;
  }
  return is_stale;
}

// Returns the cached result, or computes and caches it. All ranks must hit or miss alike, so
// nothing here depends on when Python frees an object.
template <class Compute>
at::Tensor remembered(const Operand& operand, const Step::Route& route, uint64_t shared,
                      Compute compute) {
  const at::Tensor& x = operand.tensor();
  // Nothing is cached on a leaf that needs a gradient, since the leaf outlives the graph of the
  // cached result.
  if (!route.may_remember || !operand.label || x.is_inference() || x.is_sparse() ||
      (x.requires_grad() && x.is_leaf())) {
    return compute();
  }
  const auto [writes, version] = state_of(x);
  const auto content = static_cast<int64_t>(route.moves ? content_of(x) : 0);
  Remembered wanted{
      route.moves,
      shared,
      {writes, version, content, c10::GradMode::is_enabled(), x.requires_grad(), enter_trace()}};
  const auto is_wanted = [&](const Remembered& each) {
    return each.is_reduced == wanted.is_reduced && each.shared_mesh_dims == shared;
  };
  std::vector<Remembered>& all = as_label(operand.label).remembered;
  const auto found = std::ranges::find_if(all, is_wanted);
  if (found != all.end()) {
    at::Tensor known = found->result;
    if (!is_stale_anywhere(found->state != wanted.state, route)) return known;
  }
  wanted.result = compute();
  std::erase_if(all, is_wanted);
  return all.emplace_back(std::move(wanted)).result;
}

}  // namespace

at::Tensor prepared(const Operand& operand, const Step::Route& route) {
  const auto placed = [&] {
    if (!route.moves) return operand.tensor();
    return remembered(operand, route, 0, [&] { return moved(operand, route); });
  };
  if (route.sharing.empty()) return placed();
  return remembered(operand, route, route.shared_mesh_dims,
                    [&] { return with_summed_gradient(placed(), route); });
}

}  // namespace anyshard::dispatch
