#include "comm/handshake/agreement.h"

#include <c10/core/DeviceType.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "comm/group.h"
#include "layout/errors.h"
#include "layout/wording.h"

namespace anyshard {
namespace {

using Headers = std::span<const Header>;

bool everyone(const Header& /*header*/) { return true; }

template <class Counts, class Key>
bool agree(Headers headers, Counts counts, Key key) {
  const Header* first = nullptr;
  for (const Header& header : headers) {
    if (!counts(header)) continue;
    if (first == nullptr) first = &header;
    if (!key(*first, header)) return false;
  }
  return true;
}

// Throws unless `field` is the same in all headers for which `counts` is true.
template <class Counts, class Field, class Show>
void require_same(Headers headers, std::string_view name, const char* what, Counts counts,
                  Field field, Show show) {
  if (agree(headers, counts, [&](auto& a, auto& b) { return a.*field == b.*field; })) return;
  throw_disagreement(headers, name, what,
                     [&](const Header& h) { return counts(h) ? text(show(h.*field)) : ""; });
}

std::string each(Headers headers, const std::function<std::string(const Header&)>& value) {
  std::vector<std::string> values;
  for (const Header& header : headers) values.push_back(value(header));
  return by_rank_text(values);
}

std::string call_text(const Header& header) {
  std::string name = header.caller.empty() ? collective_name(header.collective) : header.caller;
  if (header.undoes == 0) return name;
  if (header.undoes == kSomeCall) return name + " in a compiled backward";
  const CallId local = header.undoes % Group::kLocalCalls;
  return text(name, " in the backward of call ", header.undoes / Group::kLocalCalls,
              local != 0 ? text(".", local) : "");
}

void check_refusals(Headers headers, std::string_view name) {
  const auto refused = [](const Header& h) { return h.has(Header::kRefused); };
  const auto first = std::ranges::find_if(headers, refused);
  if (first == headers.end()) return;
  Sizes ranks;
  for (int64_t rank = 0; rank < std::ssize(headers); ++rank) {
    if (refused(headers[rank])) ranks.push_back(rank);
  }
  throw MismatchError(text(name, " was given an invalid argument on ", ranks_text(ranks), ". Rank ",
                           ranks[0], " says: ", first->note));
}

bool serves_sharded_tensors(Headers headers) {
  return std::ranges::any_of(headers, [](auto& h) { return h.origin != 0; });
}

bool are_in_one_call(Headers headers) {
  const auto same = [](const Header& a, const Header& b) {
    return a.collective == b.collective && (a.undoes == 0) == (b.undoes == 0) &&
           a.caller == b.caller;
  };
  const auto knows = [](const Header& h) { return h.undoes != kSomeCall; };
  return agree(headers, everyone, same) &&
         agree(headers, knows, [](auto& a, auto& b) { return a.undoes == b.undoes; });
}

void check_same_call(Headers headers) {
  if (are_in_one_call(headers)) return;
  const bool backward = std::ranges::any_of(headers, [](auto& h) { return h.undoes != 0; });
  throw MismatchError(text("the ranks are in different calls: ", each(headers, call_text), ". ",
                           backward ? "Every rank must run backward through the same collectives, "
                                      "even one with no data."
                                    : "Every rank must make the same calls in the same order.",
                           serves_sharded_tensors(headers) ? text(" ", kReadTogether) : ""));
}

void check_same_origin(Headers headers, std::string_view name) {
  if (agree(headers, everyone, [](auto& a, auto& b) { return a.origin == b.origin; })) return;
  throw MismatchError(text("the ranks came to ", name,
                           " with pieces of different tensors: the digest of what made them is ",
                           each(headers, [](const Header& h) { return text(std::hex, h.origin); }),
                           ". They ran different operations, or gave one different integers. ",
                           kReadTogether));
}

void check_same_checksum(Headers headers, std::string_view name) {
  if (agree(headers, everyone, [](auto& a, auto& b) { return a.checksum == b.checksum; })) return;
  throw MismatchError(
      text(name,
           " needs the same indices, targets and class weights on every rank, but their "
           "checksum is ",
           each(headers, [](const Header& h) { return text(std::hex, h.checksum); }),
           ". Is the group a data-parallel one, where each rank has a batch of its own?"));
}

void check_compiled_graphs(Headers headers, std::string_view name) {
  const auto needs = [](const Header& h) { return h.has(Header::kNeedsGrad); };
  const auto cannot = [&](const Header& h) { return h.has(Header::kCompiled) && !needs(h); };
  if (std::ranges::none_of(headers, cannot) || std::ranges::none_of(headers, needs)) return;
  throw_disagreement(headers, text("under torch.compile, ", name), "requires_grad",
                     [&](const Header& h) { return needs(h) ? "True" : "False"; });
}

bool describes_data(const Header& header) {
  switch (header.collective) {
    case Collective::AllGather:
    case Collective::AllGatherList:
    case Collective::Gather:
      return !stands_for_nothing(header);
    default:
      return header.has(Header::kHasInput);
  }
}

// Whether this header's device must match the others'. In a gather, an empty CPU tensor may join
// pieces on any device.
bool tells_device(const Header& header) {
  const bool is_empty = std::ranges::count(header.shape, 0) > 0;
  const bool gathers = header.collective == Collective::AllGather ||
                       header.collective == Collective::AllGatherList ||
                       header.collective == Collective::Gather;
  return describes_data(header) &&
         !(gathers && is_empty && header.device == static_cast<int8_t>(c10::kCPU));
}

const char* root_name(Collective collective) {
  if (collective == Collective::Listed) return "the root";
  return collective == Collective::Gather ? "group_dst" : "group_src";
}

bool has_input(const Header& header) { return header.has(Header::kHasInput); }

// If no rank has any elements, an empty tensor on a GPU still decides the result's device.
bool is_off_the_cpu(const Header& header) {
  return has_input(header) && header.device != static_cast<int8_t>(c10::kCPU);
}

void check_each_fact(Headers headers, std::string_view name) {
  const auto as_is = [](const auto& value) { return value; };
  check_refusals(headers, name);
  check_same_call(headers);
  check_same_origin(headers, name);
  require_same(headers, name, "its set of arguments", everyone, &Header::note, as_is);
  check_same_checksum(headers, name);
  check_compiled_graphs(headers, name);
  require_same(headers, name, "op", everyone, &Header::op, op_name);
  require_same(headers, name, "grad", everyone, &Header::grad, [](Grad grad) {
    return std::array{"None", "\"sum\"", "\"local\""}.at(static_cast<size_t>(grad));
  });
  require_same(headers, name, root_name(headers[0].collective), everyone, &Header::root, as_is);
  const auto is_nested = [](const Header& h) { return h.has(Header::kNested); };
  if (!agree(headers, describes_data,
             [&](auto& a, auto& b) { return is_nested(a) == is_nested(b); })) {
    throw_disagreement(headers, name, "the kind of input", [&](const Header& h) {
      if (!describes_data(h)) return "";
      return is_nested(h) ? "a dict, list or tuple" : "a tensor";
    });
  }
  require_same(headers, name, "dtype", describes_data, &Header::dtype, dtype_text);
  require_same(headers, name, "the kind of device", tells_device, &Header::device,
               [](int8_t device) { return static_cast<c10::DeviceType>(device); });
  const auto has_sizes = [](const Header& h) { return !h.sizes.empty(); };
  if (!has_own_sizes(headers[0].collective) && !agree(headers, has_sizes, [](auto& a, auto& b) {
        return a.sizes_digest == b.sizes_digest;
      })) {
    throw_disagreement(headers, name, "sizes",
                       [&](const Header& h) { return has_sizes(h) ? tuple_text(h.sizes) : ""; });
  }
}

}  // namespace

bool claims_differ(Headers headers) {
  return !agree(headers, everyone, [](auto& a, auto& b) { return a.claims == b.claims; }) &&
         std::ranges::none_of(headers, [](auto& h) { return h.has(Header::kRefused); }) &&
         are_in_one_call(headers);
}

c10::DeviceType agreed_device(Headers headers) {
  auto found = std::ranges::find_if(headers, tells_device);
  if (found == headers.end()) found = std::ranges::find_if(headers, is_off_the_cpu);
  return found == headers.end() ? c10::kCPU : static_cast<c10::DeviceType>(found->device);
}

std::string dtype_text(int8_t dtype) {
  return text("torch.", c10::getDtypeNames(static_cast<c10::ScalarType>(dtype)).first);
}

bool stands_for_nothing(const Header& header) {
  return !header.has(Header::kHasInput) || (header.shape.size() == 1 && header.shape[0] == 0);
}

void throw_disagreement(Headers headers, std::string_view name, std::string_view what,
                        const std::function<std::string(const Header&)>& value) {
  throw MismatchError(
      text(name, " needs ", what, " to agree, but it is ", each(headers, value), "."));
}

const Header& check_agreement(Headers headers, std::string_view name) {
  const auto is_like_the_first = [&first = headers[0]](const Header& h) {
    return std::memcmp(static_cast<const Facts*>(&h), static_cast<const Facts*>(&first),
                       sizeof(Facts)) == 0 &&
           h.caller == first.caller && h.note == first.note;
  };
  if (headers[0].has(Header::kRefused) ||
      !std::ranges::all_of(headers.subspan(1), is_like_the_first)) {
    check_each_fact(headers, name);
  }
  auto found = std::ranges::find_if(headers, describes_data);
  if (found == headers.end()) found = std::ranges::find_if(headers, has_input);
  if (found == headers.end()) {
    throw std::invalid_argument(
        text(name, " needs a tensor on at least one rank, but all passed None"));
  }
  return *found;
}

int64_t agreed_dim(Headers headers, std::string_view name, int32_t Facts::* dim, int64_t ndim) {
  const auto wrapped = [&](const Header& h) { return h.*dim < 0 ? h.*dim + ndim : h.*dim; };
  if (!agree(headers, everyone, [&](auto& a, auto& b) { return wrapped(a) == wrapped(b); })) {
    throw_disagreement(headers, name, dim == &Facts::dim ? "dim" : "cat_dim",
                       [&](const Header& h) { return text(h.*dim); });
  }
  return wrap_dim(headers[0].*dim, ndim);
}

void check_sizes_on_all_or_none(Headers headers, std::string_view name) {
  if (agree(headers, everyone, [](auto& a, auto& b) { return a.sizes.empty() == b.sizes.empty(); }))
    return;
  throw_disagreement(headers, name, "sizes",
                     [](auto& h) { return h.sizes.empty() ? "None" : tuple_text(h.sizes); });
}

GatherPlan agreed_gather(Headers headers, const Header& reference, std::string_view name,
                         const std::optional<Sizes>& sizes, std::optional<int64_t> only) {
  static const Shape one{1};
  const bool scalars = reference.shape.empty();
  c10::SmallVector<const Shape*, 8> shapes;
  for (const Header& header : headers) {
    const bool nothing = stands_for_nothing(header) && &header != &reference;
    if (!nothing && header.shape.size() != reference.shape.size()) {
      throw_disagreement(headers, name, "the number of dimensions", [](const Header& h) {
        return stands_for_nothing(h) ? "" : text(h.shape.size());
      });
    }
    const Shape* shape = scalars ? &one : &header.shape;
    shapes.push_back(nothing ? nullptr : shape);
  }
  const int64_t dim =
      agreed_dim(headers, name, &Header::dim, scalars ? 1 : std::ssize(reference.shape));
  GatherPlan plan = plan_gather({shapes.data(), shapes.size()}, dim, name);

  check_sizes_on_all_or_none(headers, name);
  if (!sizes) return plan;
  const int64_t ranks = std::ssize(headers);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const int64_t expected = held_length(*sizes, rank, ranks);
    if (plan.sizes[rank] != expected && only.value_or(rank) == rank) {
      throw MismatchError(text(name, " got sizes ", tuple_text(*sizes), ", which give rank ", rank,
                               " a length of ", expected, " along dim ", dim,
                               ", but its piece has ", plan.sizes[rank], "."));
    }
  }
  return plan_runs(plan.shape, dim, *sizes);
}

void check_same_shapes(Headers headers, std::string_view name) {
  require_same(headers, name, "the shape", everyone, &Header::shape,
               [](const Shape& shape) { return tuple_text(shape); });
}

}  // namespace anyshard
