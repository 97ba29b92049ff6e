// What a function that is built on collectives passes to each of them: the group, and the name and
// settings that its ranks must agree on.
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
  std::string caller = {};
  std::string settings = {};
  Tensors shared = {};  // indices and class weights, whose shapes and values are compared
  Origin origin = {};

  // Set in an operator's autograd kernel, whose tensors may have no data.
  bool is_from_operator = false;

  [[nodiscard]] bool uses_operators() const { return is_from_operator || is_traced(); }
  [[nodiscard]] Values after(Values arguments) const;

  // A new Call, whose header will have this link's caller, settings and shared tensors.
  [[nodiscard]] Call call() const;
};

// Whom a rank exchanges with. `ranks` has the mesh's rank for each of the group's. With no group,
// no rank sends anything.
struct Neighbours {
  // The part of an operator's schema that describes the neighbours. An operator with two sets of
  // them adds a `suffix` to the second set's names.
  static std::string schema(const char* suffix = "");
  static constexpr size_t kValues = 4;
  static Neighbours of_operator(std::span<const c10::IValue> arguments);

  Link link;
  Sizes ranks;

  [[nodiscard]] Values after(Values arguments) const;
};

// The names of the links' groups, as an operator's argument.
c10::IValue names_of(const std::vector<Link>& links);
std::vector<Link> links_named(const c10::IValue& names, const std::string& caller,
                              const std::string& settings);

// The all-to-all that sends parts of `packed` to some neighbours. The numbers of elements to send
// and to receive are keyed by position in the mesh.
Call exchange_with(const Neighbours& neighbours, const at::Tensor& packed,
                   const std::map<int64_t, int64_t>& sent,
                   const std::map<int64_t, int64_t>& received);

// Whether the host may read `x` for a check. It would have to wait for a GPU, and a tracer would
// record what it read as a constant.
bool may_read(const at::Tensor& x);

}  // namespace anyshard
