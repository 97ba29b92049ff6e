// The synchronous collectives as operators. Their derivatives are those of collectives.cpp.
#pragma once

#include "autograd/link.h"

namespace anyshard {

using SymSizes = std::vector<c10::SymInt>;

// A call whose lengths may be symbols, as they are while a graph is traced.
struct SymCall {
  Collective collective = Collective::AllGather;
  at::Tensor x;
  // The result's shape. It is also an argument of the operator, so that ranks with different shapes
  // do not share an entry in the compiler's cache.
  SymSizes shape = {};
  int64_t dim = 0;
  int64_t cat_dim = dim;
  int64_t root = 0;
  std::optional<SymSizes> sizes = {};
  std::optional<SymSizes> recv_sizes = {};
  Op op = Op::Sum;
  Grad grad = Grad::Unsaid;
  bool trusted = false;

  static SymCall of(const Call& call);
  // The same call with its symbolic lengths replaced by numbers, and with the caller's name and
  // settings from `link`.
  [[nodiscard]] Call concrete(const Link& link) const;
};

// Makes `call` through its operator, after filling in its shape and the lengths that it left out.
// Where only the other ranks know those, it first asks them, which needs real data.
at::Tensor call_operator(const Link& link, SymCall& call);

// Each rank's tensor has a shape of its own, so they go through all_gather's operator as vectors.
Tensors all_gather_list_by_operator(const Link& link, const SymCall& call);

// Makes `call`, a part of a backward, through its operator.
at::Tensor call_operator_in_backward(const Link& link, const SymCall& call);

// What stands in a graph for the backward of a call without `grad`. A compiled backward runs for
// all of its graph's results, with zeros for those not in use. So it raises unless `g` is zeros.
at::Tensor unsaid_gradient(const at::Tensor& g, const SymSizes& shape, Collective forward);

void define_collective_operators();

}  // namespace anyshard
