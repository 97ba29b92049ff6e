#include "comm/collectives/collectives.h"

#include "comm/collectives/nest.h"
#include "comm/faults.h"
#include "comm/handshake/agreement.h"
#include "kernels/reduce.h"
#include "layout/errors.h"
#include "layout/gather_plan.h"
#include "layout/wording.h"

// Each collective checks its own arguments, exchanges and compares headers (`greet`), and then
// moves the data (`deliver`). It checks `sizes` against its tensor only after the exchange, so that
// ranks that disagree all get that error and not a local one.
namespace anyshard {
namespace {

using Regions = c10::SmallVector<Region, 8>;

// Up to this many bytes received, an all-reduce sends everything to everyone in one step. On a
// backend a second step costs a second launch, in whose time a GPU's links carry far more.
constexpr int64_t kOneStepReduce = int64_t{32} << 10;
constexpr int64_t kOneStepReduceOnBackend = int64_t{256} << 10;

Ints ints(at::IntArrayRef values) { return {values.data(), values.size()}; }
Ints given(const std::optional<Sizes>& sizes) { return sizes ? Ints(*sizes) : Ints(); }
Send to_all(const Region& region) { return {Send::kAll, {&region, 1}}; }
Send to_each(const Regions& regions) { return {Send::kEach, {regions.data(), regions.size()}}; }
Receive into(const Regions& regions) { return {{regions.data(), regions.size()}}; }

Regions pieces_of(const at::Tensor& whole, const GatherPlan& plan, int64_t ranks) {
  Regions regions;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    regions.push_back(region_of(whole, plan.piece(rank, ranks, whole.element_size())));
  }
  return regions;
}

// One region a rank, all empty but `rank`'s.
Regions only(int64_t rank, const at::Tensor& tensor, int64_t ranks) {
  Regions regions(ranks, region_of(tensor, Blocks::range(0, 0)));
  regions[rank] = region_of(tensor);
  return regions;
}

void check_sizes(const char* name, const std::optional<Sizes>& sizes, int64_t ranks, bool runs) {
  if (!sizes) return;
  const int64_t count = std::ssize(*sizes);
  TORCH_CHECK_VALUE(runs ? count > 0 && count % ranks == 0 : count == ranks, name, " has ", count,
                    " entries, but needs one for each of the ", ranks, " ranks",
                    runs ? ", or the same number of runs for each" : "");
  TORCH_CHECK_VALUE(std::ranges::min(*sizes) >= 0, name, " must not be negative, but is ",
                    tuple_text(*sizes));
}

void check_fit(std::string_view name, Ints sizes, Ints shape, int64_t dim, int64_t rank) {
  if (sum(sizes) == shape[dim]) return;
  throw MismatchError(text(name, " got sizes ", tuple_text(sizes), " on rank ", rank,
                           ", which add up to ", sum(sizes), ", but dim ", dim, " of shape ",
                           tuple_text(shape), " has length ", shape[dim], "."));
}

// How this rank cuts its tensor. It has no pieces where the sizes do not fit.
struct Cut {
  GatherPlan plan;
  Regions pieces;

  Cut(const at::Tensor& x, const Call& call, int64_t ranks) {
    const int64_t dim = wrap_dim(call.dim, x.dim());
    plan =
        plan_runs(ints(x.sizes()), dim, call.sizes ? *call.sizes : chunk_sizes(x.size(dim), ranks));
    if (plan.shape[dim] == x.size(dim)) pieces = pieces_of(x, plan, ranks);
  }
};

// The exchange of headers for reduce_scatter and split, where all ranks must have the same shape
// and sizes.
void greet_with_same_cut(Meeting& meeting, const Call& call, const Cut& cut, const Send& send) {
  meeting.greet(send, cut.plan.sizes);
  const Shape& shape = meeting.reference().shape;
  check_same_shapes(meeting.headers(), call.name());
  agreed_dim(meeting.headers(), call.name(), &Header::dim, std::ssize(shape));
  check_fit(call.name(), cut.plan.sizes, shape, cut.plan.dim, meeting.rank());
}

GatherPlan agreed_gather(const Meeting& meeting, const Call& call) {
  return agreed_gather(meeting.headers(), meeting.reference(), call.name(), call.sizes,
                       meeting.is_checked() ? std::nullopt : std::optional(meeting.rank()));
}

// The piece that this rank adds to a gather.
Region own_piece(Meeting& meeting, const Call& call) {
  if (!call.x.defined()) return {};
  const at::Tensor& x = meeting.input();
  if (!call.nest && (x.dim() != 1 || x.numel() > 0))
    wrap_dim(call.dim, std::max<int64_t>(x.dim(), 1));
  return region_of(x);
}

Result all_gather(Meeting& meeting, const Call& call) {
  check_sizes("sizes", call.sizes, meeting.ranks(), /*runs=*/true);
  const Region own = own_piece(meeting, call);
  meeting.greet(to_all(own), given(call.sizes));
  if (meeting.reference().has(Header::kNested)) return receive_nests(meeting, call, to_all(own));
  GatherPlan plan = agreed_gather(meeting, call);
  meeting.check_outs([&](int64_t) { return Ints(plan.shape); });
  Result result{.tensor = meeting.output(plan.shape), .dim = plan.dim};
  meeting.deliver(to_all(own), into(pieces_of(result.tensor, plan, meeting.ranks())));
  result.sizes = std::move(plan.sizes);
  return result;
}

Result all_gather_list(Meeting& meeting, const Call& call) {
  const Region own = call.x.defined() ? region_of(meeting.input()) : Region();
  meeting.greet(to_all(own));
  Result result;
  for (const Header& header : meeting.headers()) {
    result.list.push_back(meeting.output(header.has(Header::kHasInput) ? header.shape : Shape{0}));
    result.sizes.push_back(result.list.back().numel());
  }
  Regions pieces;
  for (const at::Tensor& tensor : result.list) pieces.push_back(region_of(tensor));
  meeting.deliver(to_all(own), into(pieces));
  return result;
}

Result gather(Meeting& meeting, const Call& call) {
  const int64_t ranks = meeting.ranks();
  check_root("group_dst", call.root, ranks);
  check_sizes("sizes", call.sizes, ranks, /*runs=*/false);
  const Region own = own_piece(meeting, call);
  // For a nest, all ranks get this rank's manifest, even in a gather to one rank, so that all can
  // check the leaves.
  Regions sent(ranks, {own.data, Blocks::range(0, static_cast<int64_t>(call.tally)), own.tensor});
  sent[call.root] = own;
  meeting.greet(to_each(sent), given(call.sizes));
  if (meeting.reference().has(Header::kNested)) return receive_nests(meeting, call, to_each(sent));
  GatherPlan plan = agreed_gather(meeting, call);
  Result result{.dim = plan.dim, .sizes = plan.sizes};
  if (meeting.rank() != call.root) plan = plan_runs(plan.shape, plan.dim, Sizes(ranks));
  result.tensor = meeting.output(plan.shape);
  meeting.deliver(to_each(sent), into(pieces_of(result.tensor, plan, ranks)));
  return result;
}

Result scatter(Meeting& meeting, const Call& call) {
  const int64_t ranks = meeting.ranks();
  check_root("group_src", call.root, ranks);
  check_sizes("sizes", call.sizes, ranks, /*runs=*/false);
  std::optional<Cut> cut;
  if (meeting.rank() == call.root) cut.emplace(meeting.input(), call, ranks);
  const Send send = cut ? to_each(cut->pieces) : Send{Send::kEach, {}};
  meeting.greet(send, cut ? Ints(cut->plan.sizes) : given(call.sizes));
  const Header& source = meeting.reference();
  const int64_t dim =
      agreed_dim(meeting.headers(), call.name(), &Header::dim, std::ssize(source.shape));
  if (std::ssize(source.sizes) != ranks) throw corrupt_header();
  check_fit(call.name(), source.sizes, source.shape, dim, call.root);
  Shape shape = source.shape;
  shape[dim] = source.sizes[meeting.rank()];
  Result result{.tensor = meeting.output(shape), .dim = dim, .sizes = source.sizes};
  meeting.deliver(send, into(only(call.root, result.tensor, ranks)));
  return result;
}

Result broadcast(Meeting& meeting, const Call& call) {
  check_root("group_src", call.root, meeting.ranks());
  const Region own = meeting.rank() == call.root ? region_of(meeting.input()) : Region();
  meeting.greet(to_all(own));
  Result result{.tensor = meeting.output(meeting.reference().shape)};
  meeting.deliver(to_all(own), into(only(call.root, result.tensor, meeting.ranks())));
  return result;
}

Result all_reduce(Meeting& meeting, const Call& call) {
  const int64_t ranks = meeting.ranks();
  const at::Tensor& x = meeting.input();
  const ReduceKernel kernel = reduce_kernel(x.scalar_type(), call.op);
  const Region whole = region_of(x);
  // With more data and ranks, each rank reduces one part and the parts are then gathered.
  const int64_t limit = meeting.is_by_backend() ? kOneStepReduceOnBackend : kOneStepReduce;
  const bool one_step = ranks <= 2 || whole.size() * (ranks - 1) <= limit;
  GatherPlan plan;
  Regions parts;
  if (!one_step) {
    plan = plan_runs(Shape{0}, 0, chunk_sizes(x.numel(), ranks));
    parts = pieces_of(x, plan, ranks);
  }
  Send send = one_step ? to_all(whole) : to_each(parts);
  send.reduced = true;
  send.overwritten = one_step && call.out.defined();
  meeting.greet(send);
  check_same_shapes(meeting.headers(), call.name());
  meeting.check_outs([&](int64_t) { return ints(x.sizes()); });
  Result result{.tensor = meeting.output(x.sizes())};
  Regions outputs;
  if (!one_step) outputs = pieces_of(result.tensor, plan, ranks);
  const Region reduced = one_step ? region_of(result.tensor) : outputs[meeting.rank()];
  if (meeting.can_delegate_all_reduce()) {
    // Neither the backend nor the transport reports how many bytes it received, so anyshard.trace()
    // gets the count that the algorithm below would have.
    meeting.delegate_all_reduce(result.tensor, kernel,
                                whole.size() + (reduced.size() * (ranks - 2)));
    return result;
  }
  meeting.deliver(send, {{&reduced, 1}, kernel, call.op});
  if (!one_step) meeting.exchange(to_all(reduced), into(outputs));
  return result;
}

Result reduce_scatter(Meeting& meeting, const Call& call) {
  const int64_t ranks = meeting.ranks();
  check_sizes("sizes", call.sizes, ranks, /*runs=*/true);
  const at::Tensor& x = meeting.input();
  const ReduceKernel kernel = reduce_kernel(x.scalar_type(), call.op);
  Cut cut(x, call, ranks);
  Send send = to_each(cut.pieces);
  send.reduced = true;
  greet_with_same_cut(meeting, call, cut, send);
  meeting.check_outs([&](int64_t rank) { return cut.plan.piece_shape(rank, ranks); });
  Result result{.tensor = meeting.output(cut.plan.piece_shape(meeting.rank(), ranks)),
                .dim = cut.plan.dim,
                .sizes = std::move(cut.plan.sizes)};
  const Region reduced = region_of(result.tensor);
  meeting.deliver(send, {{&reduced, 1}, kernel, call.op});
  return result;
}

Result split(Meeting& meeting, const Call& call) {
  check_sizes("sizes", call.sizes, meeting.ranks(), /*runs=*/true);
  Cut cut(meeting.input(), call, meeting.ranks());
  greet_with_same_cut(meeting, call, cut, {});
  Result result{.tensor = meeting.output(cut.plan.piece_shape(meeting.rank(), meeting.ranks())),
                .dim = cut.plan.dim,
                .sizes = std::move(cut.plan.sizes)};
  meeting.keep(region_of(result.tensor), cut.pieces[meeting.rank()]);
  return result;
}

Result sum_grad(Meeting& meeting, const Call& call) {
  meeting.input(/*reads=*/false);
  meeting.greet({});
  check_same_shapes(meeting.headers(), call.name());
  return {.tensor = call.x};
}

// Moves nothing. Returns each rank's `tally` in `sizes`.
Result compare(Meeting& meeting, const Call& /*call*/) {
  meeting.input(/*reads=*/false);
  meeting.greet({});
  Result result;
  for (const Header& header : meeting.headers()) {
    result.sizes.push_back(static_cast<int64_t>(header.tally));
  }
  return result;
}

// From the headers of an all_to_all, the plan by which `rank` concatenates what it receives.
GatherPlan arrivals_at(int64_t rank, const Meeting& meeting, const Call& call, int64_t dim,
                       int64_t cat_dim) {
  const auto headers = meeting.headers();
  Shape shape = headers[rank].shape;
  shape[dim] = headers[rank].sizes[rank];
  Sizes lengths;
  for (int64_t peer = 0; peer < meeting.ranks(); ++peer) {
    const Header& from = headers[peer];
    const int64_t sent =
        meeting.sends_digests() ? meeting.sizes_sent_here()[peer] : from.sizes[rank];
    lengths.push_back(cat_dim == dim ? sent : from.shape[cat_dim]);
  }
  const Sizes& said = headers[rank].recv_sizes;
  if (!meeting.is_checked()) lengths = said;
  if (!said.empty() && said != lengths) {
    throw MismatchError(text(call.name(), " got recv_sizes ", tuple_text(said), " on rank ", rank,
                             ", but the ranks send it ", tuple_text(lengths), "."));
  }
  return plan_runs(shape, cat_dim, std::move(lengths));
}

// Checks `sizes`, `recv_sizes` and `out` of the ranks from `first` up to `end` against each other.
void check_arrivals(const Meeting& meeting, const Call& call, int64_t dim, int64_t cat_dim,
                    int64_t first, int64_t end) {
  const auto headers = meeting.headers();
  for (int64_t rank = first; rank < end; ++rank) {
    const Header& header = headers[rank];
    if (std::ssize(header.sizes) != meeting.ranks()) throw corrupt_header();
    check_fit(call.name(), header.sizes, header.shape, dim, rank);
    if (cat_dim != dim && header.sizes_digest != headers[0].sizes_digest) {
      throw_disagreement(headers, call.name(), "sizes, where cat_dim is not dim,",
                         [](const Header& h) { return tuple_text(h.sizes); });
    }
  }
  for (int64_t rank = first; rank < end; ++rank) {
    if (!headers[rank].recv_sizes.empty()) arrivals_at(rank, meeting, call, dim, cat_dim);
  }
  meeting.check_outs([&](int64_t r) { return arrivals_at(r, meeting, call, dim, cat_dim).shape; });
}

Result all_to_all(Meeting& meeting, const Call& call) {
  const int64_t ranks = meeting.ranks();
  check_sizes("sizes", call.sizes, ranks, /*runs=*/false);
  check_sizes("recv_sizes", call.recv_sizes, ranks, /*runs=*/false);
  const at::Tensor& x = meeting.input();
  wrap_dim(call.cat_dim.value_or(call.dim), x.dim());
  Cut cut(x, call, ranks);
  meeting.greet(to_each(cut.pieces), cut.plan.sizes);

  const auto headers = meeting.headers();
  c10::SmallVector<const Shape*, 8> shapes;
  for (const Header& header : headers) {
    if (header.shape.size() != headers[0].shape.size()) {
      throw_disagreement(headers, call.name(), "the number of dimensions",
                         [](const Header& h) { return text(h.shape.size()); });
    }
    shapes.push_back(&header.shape);
  }
  const int64_t dim = agreed_dim(headers, call.name(), &Header::dim, x.dim());
  const int64_t cat_dim = agreed_dim(headers, call.name(), &Header::cat_dim, x.dim());
  plan_gather({shapes.data(), shapes.size()}, cat_dim, call.name());  // checks the other dimensions
  if (meeting.sends_digests()) {
    meeting.pool_verdicts(to_each(cut.pieces), [&] {
      check_arrivals(meeting, call, dim, cat_dim, meeting.rank(), meeting.rank() + 1);
    });
  }
  if (!meeting.sends_digests()) check_arrivals(meeting, call, dim, cat_dim, 0, ranks);

  GatherPlan plan = arrivals_at(meeting.rank(), meeting, call, dim, cat_dim);
  Result result{.tensor = meeting.output(plan.shape),
                .dim = dim,
                .cat_dim = cat_dim,
                .sizes = std::move(cut.plan.sizes)};
  meeting.deliver(to_each(cut.pieces), into(pieces_of(result.tensor, plan, ranks)));
  result.recv_sizes = std::move(plan.sizes);
  return result;
}

}  // namespace

void check_root(const char* name, int64_t root, int64_t ranks) {
  TORCH_CHECK_VALUE(root >= 0 && root < ranks, name, " is ", root, ", but the group has ", ranks,
                    " ranks");
}

Result meet(Meeting& meeting, const Call& call) {
  // In the order of Collective.
  constexpr std::array bodies{all_gather, all_gather_list, all_reduce, reduce_scatter,
                              all_to_all, scatter,         gather,     broadcast,
                              split,      sum_grad,        compare};
  return meet(meeting, [&] {
    if (call.problem) std::rethrow_exception(call.problem);
    return bodies.at(static_cast<size_t>(call.collective))(meeting, call);
  });
}

Result meet(Meeting& meeting, c10::function_ref<Result()> body) {
  const at::NoGradGuard below_autograd;
  try {
    Result result = body();
    meeting.succeed(result);
    return result;
  } catch (...) {
    meeting.fail(std::current_exception());
    throw;
  }
}

}  // namespace anyshard
