#include "comm/p2p/swap.h"

#include "comm/faults.h"
#include "comm/handshake/meeting.h"
#include "kernels/copy.h"
#include "kernels/output.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

struct Outgoing final : pairs::Transfer {
  using Transfer::Transfer;
  at::Tensor tensor;
};

}  // namespace

class Swap::Incoming final : public pairs::Transfer {
 public:
  using Transfer::Transfer;

  std::byte* place(int64_t bytes) override {
    read_header(said, header, peer);
    if (said.has(Header::kRefused) || said.tally != 0) return nullptr;
    const c10::InferenceMode as_issued(inference_);
    tensor = new_output(said.shape, static_cast<at::ScalarType>(said.dtype), at::kCPU);
    const Region whole = region_of(tensor);
    if (whole.size() != bytes) throw corrupt_header(peer);
    return whole.data;
  }

  Header said;
  at::Tensor tensor;

 private:
  bool inference_ = c10::InferenceMode::is_enabled();
};

Swap::Swap(Group& group, SwapCall call) : group_(group), call_(std::move(call)) {
  group_.check_usable();
  const at::NoGradGuard below_autograd;
  // Post the receive before the send, so that the message goes straight into its tensor and is not
  // buffered.
  if (call_.from != kNobody) {
    incoming_ = std::make_shared<Incoming>(call_.from, tag(call_.awaits));
    group_.pairs().receive(incoming_);
  }
  if (call_.to != kNobody) post();
  if (!sent_ || !incoming_) return;
  // Launch a shift's GPU receive now, so that the data travels while the caller computes.
  try {
    group_.pairs().wait(*incoming_);
    take_mail();
  } catch (...) {
    group_.abandon_soon(message_of(std::current_exception()));
    throw;
  }
}

int64_t Swap::tag(CallId gradient_of) const {
  if (gradient_of != 0) return tags::kGradientOf + static_cast<int64_t>(gradient_of);
  return call_.collective == Collective::Shift ? tags::kShift : tags::kSend;
}

bool Swap::sends_with_gradient() const {
  return call_.grad_mode && !call_.is_final && call_.x.defined() && call_.x.requires_grad();
}

void Swap::post() {
  const auto outgoing = std::make_shared<Outgoing>(call_.to, tag(call_.answers));
  Header header;
  header.undoes = number_ = ++group_.messages_sent;
  header.collective = call_.collective;
  try {
    if (call_.problem) std::rethrow_exception(call_.problem);
    const at::Tensor& x = call_.x;
    check_dims(x);
    describe_tensor(header, x);
    if (sends_with_gradient()) header.flags |= Header::kNeedsGrad;
    if (call_.is_final) header.flags |= Header::kFinal;
    if (!x.is_cpu() && x.numel() > 0 && call_.to != group_.rank() &&
        BackendMail::serves(group_, x.device().type())) {
      sent_ = group_.backend_mail.send(group_, x, call_.to, header);
    }
    if (!x.is_cpu() && !x.is_meta()) group_.remember_device(x.device());
    if (!sent_) {
      outgoing->tensor = (x.is_cpu() ? materialized(x) : materialized(x).cpu()).contiguous();
      const Region whole = region_of(outgoing->tensor);
      outgoing->payload = {whole.data, static_cast<size_t>(whole.size())};
    }
  } catch (...) {
    call_.problem = std::current_exception();
    header.flags = Header::kRefused;
    header.note = message_of(call_.problem);
  }
  header.encode(0, outgoing->header);
  outgoing_ = outgoing;
  group_.pairs().send(outgoing_);
}

// Launches the receive of a GPU payload. Its header has arrived by now.
void Swap::take_mail() {
  if (!incoming_ || incoming_->error || incoming_->said.has(Header::kRefused) ||
      std::exchange(has_taken_mail_, true)) {
    return;
  }
  const auto type = static_cast<at::DeviceType>(incoming_->said.device);
  const bool is_given = call_.result_device && call_.result_device->type() == type;
  received_ =
      group_.backend_mail.receive(group_, call_.from, incoming_->said,
                                  is_given ? *call_.result_device : group_.own_device(type));
}

bool Swap::has_ended_on_host() {
  const auto polled = [&](const pairs::Transfer* each) {
    return each == nullptr || group_.pairs().poll(*each);
  };
  if (!polled(incoming_.get())) return false;
  take_mail();
  return polled(outgoing_.get());
}

bool Swap::has_ended() {
  return has_ended_on_host() && (!received_ || received_->work->isCompleted());
}

const Header& Swap::arrived_header() const { return incoming_->said; }

const at::Tensor& Swap::await_arrival() {
  if (incoming_) group_.pairs().wait(*incoming_);
  take_mail();
  if (received_) received_->work->wait();
  if (call_.problem) std::rethrow_exception(call_.problem);
  if (!incoming_ || arrived_.defined()) return arrived_;
  const Header& said = incoming_->said;
  if (said.has(Header::kRefused)) {
    throw MismatchError(text(collective_name(said.collective), " was given an invalid argument on ",
                             "rank ", call_.from, ", which says: ", said.note));
  }
  arrived_ = received_ ? received_->tensor : incoming_->tensor;
  if (const auto type = static_cast<at::DeviceType>(said.device);
      type != arrived_.device().type()) {
    arrived_ = arrived_.to(call_.result_device.value_or(group_.own_device(type)));
  }
  return arrived_;
}

void Swap::await_departure() {
  if (outgoing_) group_.pairs().wait(*outgoing_);
  // The current stream normally does not wait for a send. A CUDA graph must, since it has to join
  // every stream that it has given work to.
  if (sent_ && is_capturing(sent_->tensor.device())) sent_->work->wait();
}

}  // namespace anyshard
