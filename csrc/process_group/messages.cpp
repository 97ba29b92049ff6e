#include "process_group/messages.h"

#include "comm/handshake/agreement.h"
#include "kernels/copy.h"
#include "kernels/output.h"
#include "layout/errors.h"
#include "process_group/listed.h"

namespace anyshard::backend {
namespace {

// Its header is its dtype.
struct Message final : pairs::Transfer {
  using Transfer::Transfer;

  std::byte* place(int64_t bytes) override {
    const auto dtype = static_cast<int8_t>(header.at(0));
    const Region whole = region_of(buffer);
    if (dtype == static_cast<int8_t>(buffer.scalar_type()) && bytes == whole.size()) {
      return whole.data;
    }
    const auto item = static_cast<int64_t>(at::elementSize(static_cast<at::ScalarType>(dtype)));
    throw MismatchError(text("dist.send and dist.recv need tensors that agree, but rank ", peer,
                             " sends ", bytes / item, " elements of ", dtype_text(dtype),
                             " with tag ", tag, ", and rank ", own_rank, " has room for ",
                             buffer.numel(), " of ",
                             dtype_text(static_cast<int8_t>(buffer.scalar_type())), "."));
  }

  void on_end() override {
    if (result.defined() && !error) {
      const c10::InferenceMode writes_any_tensor;
      result.copy_(buffer);
    }
    std::exchange(work, {})->end(error);
  }

  int64_t own_rank = 0;
  at::Tensor buffer;
  at::Tensor result;  // of a receive, where it cannot be the buffer
  c10::intrusive_ptr<Work> work;
};

class MessageWork final : public Work {
 public:
  MessageWork(const GroupPtr& group, Kind kind, const Tensors& tensors,
              std::shared_ptr<Message> message)
      : Work(group, kind, tensors, tensors), message_(std::move(message)) {}

  bool isCompleted() override {
    if (const GroupPtr group = group_.lock()) group->pairs().poll(*message_);
    return Work::isCompleted();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    try {
      const auto limit = timeout > kNoTimeout ? std::optional(timeout) : std::nullopt;
      if (const GroupPtr group = group_.lock()) group->pairs().wait(*message_, limit);
    } catch (...) {
      if (!message_->has_ended()) throw;
    }
    return Work::wait(kNoTimeout);
  }

  [[nodiscard]] int sourceRank() const override {
    TORCH_CHECK(message_->has_ended(), "the source is known only after wait()");
    return static_cast<int>(message_->peer);
  }

 private:
  std::shared_ptr<Message> message_;
};

template <class Post>
c10::intrusive_ptr<c10d::Work> post_message(const GroupPtr& group, Kind kind,
                                            const Tensors& tensors, std::optional<int64_t> peer,
                                            int tag, Post post) {
  TORCH_CHECK_VALUE(tensors.size() == 1, "a message is one tensor, not ", tensors.size());
  TORCH_CHECK_VALUE(peer ? *peer >= 0 && *peer < group->size() : group->size() > 1,
                    "there is no such rank among the group's ", group->size());
  check_tensor(tensors[0]);
  const auto message = std::make_shared<Message>(peer.value_or(pairs::kAnyRank), tag);
  const auto work = c10::make_intrusive<MessageWork>(group, kind, tensors, message);
  message->own_rank = group->rank();
  message->work = work;
  try {
    group->check_usable();
    post(message);
  } catch (...) {
    message->work.reset();
    std::rethrow_exception(for_torch(std::current_exception()));
  }
  return work;
}

}  // namespace

c10::intrusive_ptr<c10d::Work> send(const GroupPtr& group, const Tensors& tensors, int64_t to,
                                    int tag) {
  const auto post = [&](const std::shared_ptr<Message>& message) {
    message->buffer = materialized(tensors[0]).contiguous();
    const Region whole = region_of(message->buffer);
    message->header = {static_cast<std::byte>(message->buffer.scalar_type())};
    message->payload = {whole.data, static_cast<size_t>(whole.size())};
    message->awaits_reply = true;
    group->pairs().send(message);
  };
  return post_message(group, {c10d::OpType::SEND, "anyshard:send"}, tensors, to, tag, post);
}

c10::intrusive_ptr<c10d::Work> receive(const GroupPtr& group, const Tensors& tensors,
                                       std::optional<int64_t> from, int tag) {
  const auto post = [&](const std::shared_ptr<Message>& message) {
    message->buffer = output_for(tensors[0]);
    if (!message->buffer.is_same(tensors[0])) message->result = tensors[0];
    group->pairs().receive(message);
  };
  const Kind kind = from ? Kind{c10d::OpType::RECV, "anyshard:recv"}
                         : Kind{c10d::OpType::RECVANYSOURCE, "anyshard:recvAnySource"};
  return post_message(group, kind, tensors, from, tag, post);
}

}  // namespace anyshard::backend
