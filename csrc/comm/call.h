// One rank's arguments to a collective, and what it gets back.
#pragma once

#include <ATen/core/Tensor.h>

#include <future>
#include <optional>

#include "comm/handshake/header.h"
#include "comm/handshake/origin.h"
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
  // Set by an operator, which records its own autograd node: whether the call will have a backward.
  std::optional<bool> has_backward;
  // A split or sum_grad whose arguments are known to agree, and so needs no exchange.
  bool trusted = false;
  // For metadata. It goes through the transport even under ANYSHARD_TRANSPORT=backend.
  bool on_host = false;
  bool async = false;
  // Compare headers before anything moves, even where the launch could come first.
  bool keeps_in_step = false;
  // The dict, list or tuple given to a gather. It is packed into `x` before the call runs.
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
  // The nest's structure, and each leaf's lengths by rank. They are set when it is unpacked.
  std::optional<std::string> skeleton;
  std::vector<Sizes> leaf_sizes;

  // Set if the call was launched before its headers were compared. It gives whether any rank needs
  // a gradient, or throws the mismatch.
  std::shared_future<bool> deferred_check;
  // Set for an asynchronous call through NCCL or its like, whose data may still be in flight.
  std::shared_ptr<BackendRoute> route;
};

}  // namespace anyshard
