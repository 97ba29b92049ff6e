// One rank's arguments to a collective, and what it gets back.
#pragma once

#include <ATen/core/Tensor.h>

#include <future>
#include <optional>

#include "comm/header.h"
#include "comm/origin.h"
#include "comm/trace.h"

namespace anyshard {

class BackendRoute;
struct Nest;

template <class Future>
bool ends_within(const Future& future, std::chrono::milliseconds patience = {}) {
  return future.wait_for(patience) == std::future_status::ready;
}

struct Call {
  Collective collective = Collective::AllGather;
  at::Tensor x;  // undefined for None
  at::Tensor out;
  int64_t dim = 0;
  std::optional<int64_t> cat_dim;
  int64_t root = 0;
  std::optional<Sizes> sizes;
  std::optional<Sizes> recv_sizes;
  Op op = Op::Sum;
  Grad grad = Grad::Unsaid;

  // For a function built on a collective: its name, and what its ranks must agree on.
  std::string caller;
  std::string settings;
  uint64_t checksum = 0;
  ClaimsPtr shared;  // in place of the checksum, for values on a device
  Origin origin;
  std::shared_ptr<const OpenClaims> claims;  // or null. They are listed as the call is issued.
  uint64_t tally = 0;

  CallId undoes = 0;
  // For a registered operator, whose backward is its caller's business: whether it will have one.
  std::optional<bool> has_backward;
  // A split or sum_grad whose arguments are known to agree, and so needs no exchange.
  bool trusted = false;
  // Numbers about a call, which stay with the headers even where CPU tensors go by the backend.
  bool on_host = false;
  bool async = false;
  // Its headers are compared before anything moves, even where it could go ahead.
  bool keeps_in_step = false;
  // Of a gather, in place of `x` until it has been packed there.
  std::shared_ptr<const Nest> nest;
  // An argument that could not be read. It is thrown once the other ranks have been told.
  std::exception_ptr problem;

  // The caller's state when it issued the call.
  bool grad_mode = false;
  Trace::List traces;

  [[nodiscard]] std::string_view name() const {
    return caller.empty() ? collective_name(collective) : std::string_view(caller);
  }
};

struct Result {
  at::Tensor tensor;             // `out` itself, where that could be written directly
  std::vector<at::Tensor> list;  // of all_gather_list, or a nest's leaves
  int64_t dim = 0;
  int64_t cat_dim = 0;
  Sizes sizes;
  Sizes recv_sizes;
  bool needs_grad = false;  // on any rank

  bool is_packed_nest = false;  // `tensor` then has each rank's in turn, and `sizes` their bytes
  // Once that has been unpacked.
  std::optional<std::string> skeleton;
  std::vector<Sizes> leaf_sizes;

  // Of a call that went ahead: `needs_grad` as the headers have it, or their disagreement.
  std::shared_future<bool> review;
  // Of an asynchronous call on the group's own backend: its payload, which has yet to land.
  std::shared_ptr<BackendRoute> route;
};

}  // namespace anyshard
