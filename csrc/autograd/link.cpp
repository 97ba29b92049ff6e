#include "autograd/link.h"

#include "comm/handshake/claims.h"
#include "comm/handshake/pace.h"
#include "kernels/dispatch.h"
#include "kernels/indices.h"
#include "layout/errors.h"
#include "layout/wording.h"

namespace anyshard {

bool may_read(const at::Tensor& x) {
  return (has_cpu_kernels(x) || checks_every_call()) && !is_traced();
}

Link Link::of_operator(const Values& arguments) {
  const auto own = std::span(arguments).last(4);
  return {.group = group_named(own[0].toStringRef()),
          .caller = own[1].toStringRef(),
          .settings = own[2].toStringRef(),
          .shared = own[3].toTensorVector(),
          .is_from_operator = true};
}

Values Link::after(Values arguments) const {
  arguments.insert(arguments.end(), {group->name, caller, settings, shared});
  return arguments;
}

Call Link::call() const {
  Call call{.caller = caller, .settings = settings, .origin = origin};
  std::string shapes;
  for (const at::Tensor& tensor : shared) {
    if (may_read(tensor) && !tensor.is_meta()) {
      call.checksum = checksum_of(tensor, call.checksum);
    } else if (group->size() > 1 && origin.digest == 0 && !tensor.is_cpu() && can_claim(tensor)) {
      // Inside a ShardedTensor's operation the tensors need no fingerprint here, since its origin
      // already covers them.
      call.shared = joined(
          {call.shared, claimed(claim_of(tensor, Claim::kShared, interned(caller)), kAllDims)});
    }
    shapes += (shapes.empty() ? "" : ", ") + tuple_text(tensor.sizes().vec());
  }
  if (!shared.empty()) call.settings = text("(shapes ", shapes, "; ", settings, ")");
  return call;
}

std::string Neighbours::schema(const char* suffix) {
  return text("int[] ranks", suffix, ", str? group", suffix, ", str caller", suffix,
              ", str settings", suffix);
}

Neighbours Neighbours::of_operator(std::span<const c10::IValue> arguments) {
  return {{.group = arguments[1].isNone() ? nullptr : group_named(arguments[1].toStringRef()),
           .caller = arguments[2].toStringRef(),
           .settings = arguments[3].toStringRef(),
           .is_from_operator = true},
          arguments[0].toIntVector()};
}

Values Neighbours::after(Values arguments) const {
  const c10::IValue name = link.group ? c10::IValue(link.group->name) : c10::IValue();
  arguments.insert(arguments.end(), {ranks, name, link.caller, link.settings});
  return arguments;
}

c10::IValue names_of(const std::vector<Link>& links) {
  c10::List<std::string> names;
  for (const Link& link : links) names.push_back(link.group->name);
  return names;
}

std::vector<Link> links_named(const c10::IValue& names, const std::string& caller,
                              const std::string& settings) {
  std::vector<Link> links;
  for (const c10::IValue& name : names.toListRef()) {
    links.push_back({group_named(name.toStringRef()), caller, settings});
  }
  return links;
}

Call exchange_with(const Neighbours& neighbours, const at::Tensor& packed,
                   const std::map<int64_t, int64_t>& sent,
                   const std::map<int64_t, int64_t>& received) {
  const auto by_group_rank = [&](const std::map<int64_t, int64_t>& sizes) {
    Sizes listed;
    for (const int64_t rank : neighbours.ranks)
      listed.push_back(sizes.contains(rank) ? sizes.at(rank) : 0);
    return listed;
  };
  Call call = neighbours.link.call();
  call.collective = Collective::AllToAll;
  call.x = packed;
  call.sizes = by_group_rank(sent);
  call.recv_sizes = by_group_rank(received);
  return call;
}

}  // namespace anyshard
