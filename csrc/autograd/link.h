// Whom a function that is built on collectives meets, and what they must agree on.
#pragma once

#include <map>

#include "autograd/operator.h"
#include "comm/call.h"
#include "comm/group.h"

namespace anyshard {

using GroupPtr = std::shared_ptr<Group>;

// Finds a process group by its name, which is how an operator gets it. The bindings set it.
inline GroupPtr (*group_named)(const std::string& name) = nullptr;

struct Link {
  // The last arguments of each operator that communicates.
  static constexpr const char* kSchema = "str group, str caller, str settings, Tensor[] shared";
  static Link of_operator(const Values& arguments);

  GroupPtr group;
  // Only where the call came through an operator. Its tensors may then have no data.
  std::optional<std::string> group_name = {};
  std::string caller = {};
  std::string settings = {};
  Tensors shared = {};  // indices and class weights, whose shapes and values are compared
  Origin origin = {};

  [[nodiscard]] bool is_operator() const { return group_name.has_value(); }
  [[nodiscard]] Values after(Values arguments) const;

  // A call whose header has all of the above.
  [[nodiscard]] Call call() const;
};

// Whom a rank exchanges with. `ranks` has the mesh's rank for each of the group's. With no group,
// no rank sends anything.
struct Neighbours {
  Link link;
  Sizes ranks;
};

// The call that sends `packed` to some of them, with these numbers of elements by rank of the mesh.
Call exchange_with(const Neighbours& neighbours, const at::Tensor& packed,
                   const std::map<int64_t, int64_t>& sent,
                   const std::map<int64_t, int64_t>& received);

// Whether a check may read `x`. On a device that would make the host wait for it.
bool may_read(const at::Tensor& x);

}  // namespace anyshard
