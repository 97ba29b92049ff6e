#include "comm/handshake/meeting.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>

#include "comm/faults.h"
#include "comm/handshake/agreement.h"
#include "comm/profiling.h"
#include "kernels/checksum.h"
#include "kernels/copy.h"
#include "kernels/output.h"
#include "layout/errors.h"
#include "layout/wording.h"

namespace anyshard {
namespace {

// The group has a reusable list of headers, but only a call that holds the turn may use it. A call
// that exchanges no headers does not take the turn.
std::vector<Header>& headers_for(Group& group, Pace pace) {
  if (pace == Pace::InStep || pace == Pace::DeferredCheck) return group.headers;
  thread_local std::vector<Header> own;
  own.resize(group.size());
  return own;
}

int32_t narrowed(int64_t value) {
  return static_cast<int32_t>(std::clamp<int64_t>(value, INT32_MIN, INT32_MAX));
}

}  // namespace

void check_dims(const at::Tensor& x) {
  TORCH_CHECK(x.dim() <= Header::kMostDims, "a tensor may have ", Header::kMostDims,
              " dimensions, but this one has ", x.dim());
}

bool names_known_types(const Header& header) {
  const auto below = [](int8_t value, auto limit) {
    return value >= 0 && value < static_cast<int8_t>(limit);
  };
  const auto is_dtype = [&](int8_t value) { return below(value, at::ScalarType::Undefined); };
  constexpr auto kDevices = at::DeviceType::COMPILE_TIME_MAX_DEVICE_TYPES;
  return is_dtype(header.dtype) && is_dtype(header.out_dtype) && below(header.device, kDevices) &&
         below(header.out_device, kDevices);
}

void describe_tensor(Header& header, const at::Tensor& x) {
  header.dtype = static_cast<int8_t>(x.scalar_type());
  header.device = static_cast<int8_t>(x.device().type());
  header.shape.assign(x.sizes().begin(), x.sizes().end());
}

void read_header(Header& header, std::span<const std::byte> bytes, int64_t sender) {
  if (!header.decode(bytes) || !names_known_types(header)) {
    throw corrupt_header(sender);
  }
}

std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& known) {
    return known.what_without_backtrace();
  } catch (const std::exception& other) {
    const std::string message = other.what();
    return message.substr(0, message.find("\n\nAt:"));  // without Python's traceback
  }
}

Meeting::Meeting(Group& group, const Call& call, Pace pace, Post post, const Header* posted)
    : group_(group),
      call_(call),
      pace_(pace),
      post_(std::move(post)),
      posted_(posted),
      headers_(headers_for(group, pace)),
      by_backend_(goes_by_backend(group, call)) {}

const at::Tensor& Meeting::input(bool reads) {
  const at::Tensor& x = call_.x;
  const at::Tensor& out = call_.out;
  if (pace_ == Pace::DeferredCheck) return x;
  TORCH_CHECK_TYPE(x.defined(), call_.name(), " needs a tensor on rank ", rank(), ", not None");
  check_dims(x);
  TORCH_CHECK(!x.is_meta() || ranks() == 1, call_.name(),
              " got a tensor on the meta device, which has no data to exchange");
  input_ = reads ? materialized(x).contiguous() : x;
  if (out.defined() && input_.is_alias_of(out) && out.is_contiguous()) {
    // An all-reduce reads each chunk before it writes it, so it can be exactly in place.
    const auto overlap = at::get_overlap_status(input_, out);
    const bool in_place = call_.collective == Collective::AllReduce &&
                          input_.const_data_ptr() == out.const_data_ptr();
    if (overlap != at::MemOverlapStatus::No && !in_place) input_ = input_.clone();
  }
  return input_;
}

void Meeting::check_own_out() const {
  const at::Tensor& out = call_.out;
  if (!out.defined()) return;
  at::assert_no_internal_overlap(out);
  TORCH_CHECK(!out.is_inference() || c10::InferenceMode::is_enabled(),
              "out is an inference tensor, and cannot be written outside inference mode");
  TORCH_CHECK(!(call_.grad_mode && out.requires_grad() && out.is_leaf()),
              "out is a leaf that requires grad, and cannot be written in place");
  TORCH_CHECK(!call_.x.defined() || call_.x.numel() == 0 || out.device() == call_.x.device(),
              "out is on ", out.device(), " but x is on ", call_.x.device());
}

void Meeting::describe(Header& header, Ints sizes) const {
  static_cast<Facts&>(header) = {.undoes = call_.undoes,
                                 .checksum = call_.checksum,
                                 .sizes_digest = checksum(sizes.data(), sizes.size_bytes()),
                                 .tally = call_.tally,
                                 .claims = call_.claims ? call_.claims->digest() : 0,
                                 .dim = narrowed(call_.dim),
                                 .cat_dim = narrowed(call_.cat_dim.value_or(call_.dim)),
                                 .root = narrowed(call_.root),
                                 .collective = call_.collective,
                                 .op = call_.op,
                                 .grad = call_.grad,
                                 .origin = call_.origin.digest};
  header.shape.clear();
  header.out_shape.clear();
  if (input_.defined()) {
    header.flags |= Header::kHasInput;
    describe_tensor(header, input_);
  }
  if (const at::Tensor& out = call_.out; out.defined()) {
    header.flags |= Header::kHasOut;
    header.out_dtype = static_cast<int8_t>(out.scalar_type());
    header.out_device = static_cast<int8_t>(out.device().type());
    header.out_shape.assign(out.sizes().begin(), out.sizes().end());
  }
  if (pace_ == Pace::Ahead) header.flags |= Header::kAhead;
  if (call_.nest) header.flags |= Header::kNested;
  if (call_.has_backward) header.flags |= Header::kCompiled;
  if (call_.has_backward.value_or(call_.grad_mode && call_.x.defined() &&
                                  call_.x.requires_grad())) {
    header.flags |= Header::kNeedsGrad;
  }
  header.sizes.assign(sizes.begin(), sizes.end());
  header.recv_sizes = call_.recv_sizes.value_or(Sizes());
  header.caller = call_.caller;
  header.note = call_.settings;
}

void Meeting::greet(const Send& send, Ints sizes) {
  if (pace_ == Pace::DeferredCheck) {
    headers_[rank()] = *posted_;
  } else {
    check_own_out();
    describe(headers_[rank()], sizes);
  }
  bool has_late = call_.claims && !call_.claims->late().empty();
  if (is_checked()) {
    exchange_headers(on_transport(send));
    if (claims_differ(headers())) has_late = compare_claims(on_transport(send));
  } else {
    stage_ = Stage::Comparing;
    std::ranges::fill(headers_, Header(headers_[rank()]));
  }
  reference_ = &check_agreement(headers(), call_.name());
  if (is_checked() && ranks() > 1) group_.audit(call_, has_late);
  needs_grad_ = std::ranges::any_of(headers(), [](auto& h) { return h.has(Header::kNeedsGrad); });
  device_ = agreed_device(headers());
  by_backend_ =
      !call_.on_host && !reference_->has(Header::kNested) && group_.backend_carries(device_);
  const bool needs_backend = by_backend_ && moves_data(call_.collective) && ranks() > 1;
  TORCH_CHECK(!needs_backend || group_.has_backend(device_), call_.name(), " sends ", device_,
              " tensors through the group's own backend, but it has none for ",
              "that device. Name one, as in init_process_group(\"cpu:gloo,cuda:nccl\").");
}

void Meeting::check_out(int64_t peer, Ints shape) const {
  const Header& header = headers()[peer];
  if (std::ranges::equal(header.out_shape, shape) && header.out_dtype == reference_->dtype &&
      header.out_device == static_cast<int8_t>(device_)) {
    return;
  }
  const auto tensor_text = [](Ints lengths, int8_t dtype, int8_t device) {
    return text(tuple_text(lengths), ", ", dtype_text(dtype), ", ",
                static_cast<at::DeviceType>(device));
  };
  const std::string message =
      text(call_.name(), " gives ",
           tensor_text(shape, reference_->dtype, static_cast<int8_t>(device_)), " on rank ", peer,
           ", but its out is ", tensor_text(header.out_shape, header.out_dtype, header.out_device));
  TORCH_CHECK(peer != rank(), message);
  throw MismatchError(message);
}

at::Device Meeting::device() const {
  for (const at::Tensor* given : {&call_.x, &call_.out}) {
    if (given->defined() && given->device().type() == device_) return given->device();
  }
  return group_.own_device(device_);
}

void Meeting::start_moving() {
  if (std::exchange(stage_, Stage::Moving) != Stage::Moving && post_) post_(headers_[rank()]);
}

at::Tensor Meeting::output(at::IntArrayRef shape) {
  if (pace_ == Pace::DeferredCheck) return at::detail::empty_meta(shape, call_.x.scalar_type());
  start_moving();
  const at::Tensor& out = call_.out;
  // An asynchronous call that goes ahead learns only later whether another rank needs a gradient.
  const bool may_need_grad = needs_grad_ || (pace_ == Pace::Ahead && call_.async);
  if (out.defined() && is_plain(out) &&
      !(call_.grad_mode && (may_need_grad || out.requires_grad()))) {
    return output_for(out);
  }
  return new_output(shape, static_cast<at::ScalarType>(reference_->dtype), device());
}

BackendRoute& Meeting::route(const at::Tensor& result) {
  if (!route_) route_ = std::make_shared<BackendRoute>(group_, input_, result, call_.async);
  return *route_;
}

void Meeting::deliver(const Send& send, const Receive& receive) {
  if (pace_ == Pace::DeferredCheck) return;
  start_moving();
  int64_t bytes = 0;
  for (int64_t peer = 0; peer < ranks(); ++peer) {
    if (peer != rank()) bytes += receive.piece(peer).size();
  }
  received_bytes_ += bytes;
  const ProfiledTransfer profiled(group_, bytes);
  if (by_backend_) {
    route(*receive.piece(rank()).tensor).deliver(send, receive);
    if (!call_.async) route_->land();
  } else if (ranks() == 1) {
    copy(receive.piece(0), send.piece(0));
  } else {
    group_.transport().deliver(send, receive);
  }
}

void Meeting::exchange(const Send& send, const Receive& receive) {
  if (!by_backend_) group_.transport().greet({}, send);
  deliver(send, receive);
}

void Meeting::keep(const Region& to, const Region& from) const {
  if (pace_ != Pace::DeferredCheck) copy(to, from);
}

bool Meeting::can_delegate_all_reduce() const {
  if (ranks() == 1) return false;
  return by_backend_ ? backends_reduce(call_.x.scalar_type(), call_.op)
                     : group_.transport().reduces_to_all();
}

void Meeting::delegate_all_reduce(const at::Tensor& result, ReduceKernel kernel,
                                  int64_t received_bytes) {
  if (pace_ == Pace::DeferredCheck) return;
  received_bytes_ += received_bytes;
  const ProfiledTransfer profiled(group_, received_bytes);
  const Region whole = region_of(input_);
  const Region total = region_of(result);
  if (!by_backend_) {
    group_.transport().deliver({Send::kAll, {&whole, 1}}, {{&total, 1}, kernel, call_.op});
    return;
  }
  route(result).all_reduce(whole, total, call_.op);
  if (!call_.async) route_->land();
}

void Meeting::succeed(Result& result) {
  result.needs_grad = needs_grad_;
  if (pace_ == Pace::DeferredCheck) return;
  start_moving();  // sum_grad has not, and may have a header to post
  if (call_.async) result.route = route_;
  if (!group_.is_real || !moves_data(call_.collective)) return;
  for (const auto& trace : call_.traces) {
    trace->add({collective_name(call_.collective), received_bytes_});
  }
}

void Meeting::fail(const std::exception_ptr& error) {
  const std::string message = message_of(error);
  if (stage_ == Stage::Moving && is_checked()) {
    group_.abandon(message);
  } else if (stage_ == Stage::Moving) {
    group_.abandon_soon(message);
  } else if (stage_ == Stage::Preparing && pace_ == Pace::InStep) {
    Header& own = headers_[rank()];
    own = {};
    own.flags = Header::kRefused;
    own.note = message;
    try {
      exchange_headers({});
    } catch (const PeerError& lost) {  // the caller's own mistake is the one to report
      if (stage_ == Stage::Moving) group_.abandon(lost.what());
    } catch (...) {
      fail(std::current_exception());
      throw;
    }
  }
  if (any_ahead_ || pace_ == Pace::DeferredCheck)
    group_.retire(message, /*is_mismatch=*/any_ahead_);
}

}  // namespace anyshard
