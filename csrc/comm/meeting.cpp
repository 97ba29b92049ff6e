#include "comm/meeting.h"

#include <ATen/MemoryOverlap.h>

#include "comm/agreement.h"
#include "comm/c10d/movement.h"
#include "comm/profiling.h"
#include "kernels/checksum.h"
#include "kernels/copy.h"
#include "kernels/dispatch.h"
#include "kernels/output.h"
#include "layout/errors.h"
#include "layout/wording.h"

namespace anyshard {
namespace {

bool needs_discovery(const Call& call, int64_t ranks) {
  switch (call.collective) {
    case Collective::AllGather:
    case Collective::Gather:
      // A rank with no data may have passed None, and then has to learn the shape.
      for (int64_t rank = 0; call.sizes && rank < ranks; ++rank) {
        if (held_length(*call.sizes, rank, ranks) == 0) return true;
      }
      return !call.sizes;
    case Collective::AllToAll:
      return !call.recv_sizes;
    case Collective::AllReduce:
    case Collective::ReduceScatter:
    case Collective::Split:
    case Collective::SumGrad:
      return false;
    default:
      return true;
  }
}

bool exchanges_headers(const Call& call, int64_t ranks) {
  if (call.trusted) return false;
  return !is_on_device(call) || needs_discovery(call, ranks) || checks_every_call();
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

int32_t narrowed(int64_t value) {
  return static_cast<int32_t>(std::clamp<int64_t>(value, INT32_MIN, INT32_MAX));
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

}  // namespace

bool checks_every_call() {
  const char* check = std::getenv("ANYSHARD_CHECK");  // NOLINT(concurrency-mt-unsafe)
  return check != nullptr && std::string_view(check) == "1";
}

bool is_on_device(const Call& call) { return call.x.defined() && !has_cpu_kernels(call.x); }

Meeting::Meeting(Group& group, const Call& call)
    : group_(group), call_(call), checked_(exchanges_headers(call, group.size())) {}

const at::Tensor& Meeting::input(bool reads) {
  const at::Tensor& x = call_.x;
  const at::Tensor& out = call_.out;
  TORCH_CHECK_TYPE(x.defined(), call_.name(), " needs a tensor on rank ", rank(), ", not None");
  TORCH_CHECK(x.dim() <= Header::kMostDims, "a tensor may have ", Header::kMostDims,
              " dimensions, but this one has ", x.dim());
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
                                 .dim = narrowed(call_.dim),
                                 .cat_dim = narrowed(call_.cat_dim.value_or(call_.dim)),
                                 .root = narrowed(call_.root),
                                 .collective = call_.collective,
                                 .op = call_.op,
                                 .grad = call_.grad,
                                 .origin = call_.origin};
  header.shape.clear();
  header.out_shape.clear();
  if (input_.defined()) {
    header.flags |= Header::kHasInput;
    header.dtype = static_cast<int8_t>(input_.scalar_type());
    header.device = static_cast<int8_t>(input_.device().type());
    header.shape.assign(input_.sizes().begin(), input_.sizes().end());
  }
  if (const at::Tensor& out = call_.out; out.defined()) {
    header.flags |= Header::kHasOut;
    header.out_dtype = static_cast<int8_t>(out.scalar_type());
    header.out_device = static_cast<int8_t>(out.device().type());
    header.out_shape.assign(out.sizes().begin(), out.sizes().end());
  }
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

void Meeting::exchange_headers(const Send& send) {
  Header& own = group_.headers[rank()];
  own.encode(ranks(), group_.encoded_header);
  // This rank compares what the others will: its header as it travels, which may be cut short.
  TORCH_CHECK(own.decode(group_.encoded_header), "the tensor is too large");
  stage_ = Stage::Comparing;  // setting up the transport fails on all ranks or abandons it itself
  if (ranks() == 1) return;
  Transport& transport = group_.transport();
  stage_ = Stage::Moving;
  transport.greet(group_.encoded_header, send);
  for (int64_t peer = 0; peer < ranks(); ++peer) {
    Header& header = group_.headers[peer];
    if (peer != rank() &&
        !(header.decode(transport.header_of(peer)) && names_known_types(header))) {
      throw PeerError(text("rank ", peer, " sent a corrupt header"));
    }
  }
  stage_ = Stage::Comparing;
}

void Meeting::greet(const Send& send, Ints sizes) {
  check_own_out();
  describe(group_.headers[rank()], sizes);
  if (checked_) {
    exchange_headers(is_on_device(call_) ? Send{send.to, {}} : send);
  } else {
    stage_ = Stage::Comparing;
    std::ranges::fill(group_.headers, Header(group_.headers[rank()]));
  }
  reference_ = &check_agreement(headers(), call_.name());
  needs_grad_ = std::ranges::any_of(headers(), [](auto& h) { return h.has(Header::kNeedsGrad); });
}

void Meeting::check_out(int64_t peer, Ints shape) const {
  const Header& header = headers()[peer];
  if (std::ranges::equal(header.out_shape, shape) && header.out_dtype == reference_->dtype &&
      header.out_device == reference_->device) {
    return;
  }
  const auto tensor_text = [](Ints lengths, int8_t dtype, int8_t device) {
    return text(tuple_text(lengths), ", ", dtype_text(dtype), ", ",
                static_cast<at::DeviceType>(device));
  };
  const std::string message =
      text(call_.name(), " gives ", tensor_text(shape, reference_->dtype, reference_->device),
           " on rank ", peer, ", but its out is ",
           tensor_text(header.out_shape, header.out_dtype, header.out_device));
  TORCH_CHECK(peer != rank(), message);
  throw MismatchError(message);
}

at::Device Meeting::device() const {
  const auto type = static_cast<at::DeviceType>(reference_->device);
  return input_.defined() && input_.device().type() == type ? input_.device() : at::Device(type);
}

at::Tensor Meeting::output(at::IntArrayRef shape) {
  stage_ = Stage::Moving;
  const at::Tensor& out = call_.out;
  if (out.defined() && out.is_contiguous() && !out.is_conj() && !out.is_neg() &&
      !(call_.grad_mode && (needs_grad_ || out.requires_grad()))) {
    std::ignore = out.mutable_data_ptr();  // gives a copy-on-write tensor memory of its own
    return out;
  }
  return new_output(shape, static_cast<at::ScalarType>(reference_->dtype), device());
}

void Meeting::deliver(const Send& send, const Receive& receive) {
  stage_ = Stage::Moving;
  int64_t bytes = 0;
  for (int64_t peer = 0; peer < ranks(); ++peer) {
    if (peer != rank()) bytes += receive.piece(peer).size();
  }
  received_bytes_ += bytes;
  const ProfiledTransfer profiled(group_, bytes);
  const at::Tensor& result = *receive.piece(rank()).tensor;
  if (ranks() == 1) {
    copy(receive.piece(0), send.piece(0));
  } else if (has_cpu_kernels(result)) {
    group_.transport().deliver(send, receive);
  } else {
    // For NCCL, waiting orders the current stream after the work and does not block the host.
    move_payload(*group_.backend(result.device().type()), send, receive,
                 {c10d::kUnsetTimeout, [](c10d::Work& work) { work.wait(); }});
  }
}

void Meeting::exchange(const Send& send, const Receive& receive) {
  if (!is_on_device(call_)) group_.transport().greet({}, send);
  deliver(send, receive);
}

void Meeting::succeed() const {
  if (!group_.is_real) return;
  if (call_.collective == Collective::Split || call_.collective == Collective::SumGrad) return;
  for (const auto& trace : call_.traces) {
    trace->add({collective_name(call_.collective), received_bytes_});
  }
}

void Meeting::fail(const std::exception_ptr& error) {
  if (stage_ == Stage::Preparing && checked_) {
    Header& own = group_.headers[rank()];
    own = {};
    own.flags = Header::kRefused;
    own.note = message_of(error);
    try {
      exchange_headers({});
    } catch (const PeerError& lost) {  // the caller's own mistake is the one to report
      if (stage_ == Stage::Moving) group_.abandon(lost.what());
    } catch (...) {
      fail(std::current_exception());
      throw;
    }
  } else if (stage_ == Stage::Moving) {
    group_.abandon(message_of(error));
  }
}

}  // namespace anyshard
