#include "autograd/link.h"

#include "comm/claims.h"
#include "comm/pace.h"
#include "kernels/dispatch.h"
#include "kernels/indices.h"
#include "layout/errors.h"
#include "layout/wording.h"

namespace anyshard {

bool may_read(const at::Tensor& x) { return has_cpu_kernels(x) || checks_every_call(); }

Link Link::of_operator(const Values& arguments) {
  const auto own = std::span(arguments).last(4);
  const std::string& name = own[0].toStringRef();
  return {group_named(name), name, own[1].toStringRef(), own[2].toStringRef(),
          own[3].toTensorVector()};
}

Values Link::after(Values arguments) const {
  arguments.insert(arguments.end(), {*group_name, caller, settings, shared});
  return arguments;
}

Call Link::call() const {
  Call call{.caller = caller, .settings = settings, .origin = origin};
  std::string shapes;
  for (const at::Tensor& tensor : shared) {
    if (may_read(tensor) && !tensor.is_meta()) {
      call.checksum = checksum_of(tensor, call.checksum);
    } else if (group->size() > 1 && origin.digest == 0 && !tensor.is_cpu() && can_claim(tensor)) {
      // The operands of a ShardedTensor's operation are in its origin.
      call.shared = joined(
          {call.shared, claimed(claim_of(tensor, Claim::kShared, interned(caller)), kAllDims)});
    }
    shapes += (shapes.empty() ? "" : ", ") + tuple_text(tensor.sizes().vec());
  }
  if (!shared.empty()) call.settings = text("(shapes ", shapes, "; ", settings, ")");
  return call;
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
