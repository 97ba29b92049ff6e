#include "comm/p2p/channel.h"

#include <array>
#include <cstring>

#include "layout/errors.h"

namespace anyshard::pairs {
namespace {

// The writer and the reader report their progress after this many bytes, so that they copy at the
// same time.
constexpr int64_t kStride = int64_t{32} << 10;
constexpr int64_t kMostHeaderBytes = int64_t{1} << 20;

}  // namespace

void Channel::send(TransferPtr transfer) {
  const int64_t number = transfer->awaits_reply ? ++numbered_ : 0;
  if (number != 0) {
    ++transfer->parts_left_;
    unanswered_[number] = transfer;
  }
  const Envelope envelope{transfer->tag, number, std::ssize(transfer->header),
                          std::ssize(transfer->payload)};
  outgoing_.push_back({envelope, std::move(transfer)});
}

bool Channel::offer(const TransferPtr& receive) {
  const auto fits = [&](const Incoming& message) {
    return message.has_header && !message.receive && message.envelope.tag == receive->tag;
  };
  if (const auto found = std::ranges::find_if(set_aside_, fits); found != set_aside_.end()) {
    assign(*found, receive);
    set_aside_.erase(found);
    end_part(receive);
    return true;
  }
  if (!arriving_ || !fits(*arriving_)) return false;
  assign(*arriving_, receive);
  return true;
}

bool Channel::is_awaited(bool or_any_rank) const {
  return (arriving_ && arriving_->receive) || !unanswered_.empty() ||
         std::ranges::any_of(desk_.receives, [&](const TransferPtr& receive) {
           return receive->peer == peer_ || (or_any_rank && receive->peer == kAnyRank);
         });
}

// A rank with something to send also reads, so two ranks that send to each other at once cannot
// both block on a full buffer.
bool Channel::wants_input() const { return !outgoing_.empty() || is_awaited(!is_own_rank_); }

bool Channel::is_relied_on() const {
  return !outgoing_.empty() || !leaving_.empty() || is_awaited(false);
}

bool Channel::advance() {
  if (!wire) return false;
  bool moved = write();
  if (read()) {
    moved = true;
    write();  // any reply
  }
  while (!leaving_.empty() && wire->duplex.released_by_far_side() >= leaving_.front().first) {
    end_part(std::move(leaving_.front().second));
    leaving_.pop_front();
    moved = true;
  }
  return moved;
}

bool Channel::write() {
  Duplex& duplex = wire->duplex;
  int64_t moved = 0;
  while (!outgoing_.empty() && moved < Duplex::kRing) {
    Outgoing& message = outgoing_.front();
    const bool replies = message.envelope.number < 0;
    using Bytes = std::span<const std::byte>;
    const std::array<Bytes, 3> parts{
        std::as_bytes(std::span(&message.envelope, 1)),
        replies ? std::as_bytes(std::span(message.objection)) : Bytes(message.transfer->header),
        replies ? Bytes() : message.transfer->payload};
    const int64_t room = std::min(duplex.room(), kStride);
    if (room == 0) break;
    int64_t start = 0;
    const int64_t before = message.done;
    for (const Bytes& part : parts) {
      const int64_t end = std::min(start + std::ssize(part), before + room);
      if (end > message.done) {
        duplex.write(&part[message.done - start], end - message.done);
        message.done = end;
      }
      start += std::ssize(part);
    }
    duplex.publish();
    moved += message.done - before;
    if (message.done < start) continue;
    if (wire->is_relayed) {
      leaving_.emplace_back(duplex.written(), std::move(message.transfer));
    } else {
      end_part(std::move(message.transfer));
    }
    outgoing_.pop_front();
  }
  return moved > 0;
}

bool Channel::read() {
  int64_t moved = 0;
  while (moved < Duplex::kRing && wants_input()) {
    const int64_t bytes = read_some(std::min(wire->duplex.available(), kStride));
    if (bytes == 0) break;
    wire->duplex.release();
    moved += bytes;
  }
  return moved > 0;
}

int64_t Channel::read_some(int64_t available) {
  int64_t left = available;
  const auto take = [&](std::byte* to, int64_t wanted) {
    const int64_t bytes = std::min(wanted, left);
    wire->duplex.read(to, bytes);
    left -= bytes;
    return bytes;
  };
  if (!arriving_) {
    Envelope envelope{};
    if (left < int64_t{sizeof(envelope)}) return 0;
    take(reinterpret_cast<std::byte*>(&envelope), sizeof(envelope));
    if (envelope.header_bytes < 0 || envelope.header_bytes > kMostHeaderBytes ||
        envelope.payload_bytes < 0) {
      throw PeerError(text("rank ", peer_, " sent a corrupt message"));
    }
    arriving_ = Incoming{envelope, std::vector<std::byte>(envelope.header_bytes)};
  }
  Incoming& message = *arriving_;
  if (!message.has_header) {
    message.done +=
        take(message.header.data() + message.done, message.envelope.header_bytes - message.done);
    if (message.done < message.envelope.header_bytes) return available - left;
    message.has_header = true;
    message.done = 0;
    header_arrived(message);
  }
  if (!message.receive && !message.aside) {
    message.aside = std::make_unique_for_overwrite<std::byte[]>(message.envelope.payload_bytes);
    message.to = message.aside.get();
  }
  message.done += take(message.to != nullptr ? message.to + message.done : nullptr,
                       message.envelope.payload_bytes - message.done);
  if (message.done < message.envelope.payload_bytes) return available - left;
  if (message.receive) {
    end_part(std::move(message.receive));
  } else if (message.envelope.number >= 0) {
    set_aside_.push_back(std::move(message));
  }
  arriving_.reset();
  return available - left;
}

void Channel::header_arrived(Incoming& message) {
  if (message.envelope.number < 0) {
    auto answered = unanswered_.extract(-message.envelope.number);
    if (!answered) throw PeerError(text("rank ", peer_, " sent a corrupt message"));
    if (!message.header.empty()) {
      answered.mapped()->error = std::make_exception_ptr(MismatchError(std::string(
          reinterpret_cast<const char*>(message.header.data()), message.header.size())));
    }
    end_part(std::move(answered.mapped()));
    return;
  }
  const auto found = std::ranges::find_if(desk_.receives, [&](const TransferPtr& receive) {
    return receive->tag == message.envelope.tag &&
           (receive->peer == peer_ || receive->peer == kAnyRank);
  });
  if (found == desk_.receives.end()) return;
  assign(message, *found);
  desk_.receives.erase(found);
}

void Channel::assign(Incoming& message, const TransferPtr& receive) {
  receive->peer = peer_;
  receive->header = std::move(message.header);
  message.receive = receive;
  message.to = nullptr;
  std::string objection;
  try {
    message.to = receive->place(message.envelope.payload_bytes);
  } catch (const std::exception& error) {
    receive->error = std::current_exception();
    objection = std::string_view(error.what()).substr(0, kMostHeaderBytes);
  }
  if (message.to != nullptr && message.done > 0) {
    std::memcpy(message.to, message.aside.get(), message.done);
  }
  message.aside.reset();
  if (message.envelope.number == 0) return;
  ++receive->parts_left_;
  const Envelope reply{0, -message.envelope.number, std::ssize(objection), 0};
  outgoing_.push_back({reply, receive, std::move(objection)});
}

void Channel::end_part(TransferPtr transfer) {
  if (--transfer->parts_left_ != 0) return;
  transfer->ended_ = true;
  desk_.ended.push_back(std::move(transfer));
}

void Channel::end_all(const std::exception_ptr& error) {
  const auto fail = [&](TransferPtr& transfer) {
    transfer->error = error;
    end_part(std::move(transfer));
  };
  for (Outgoing& message : outgoing_) fail(message.transfer);
  for (auto& [end, transfer] : leaving_) fail(transfer);
  for (auto& [number, transfer] : unanswered_) fail(transfer);
  if (arriving_ && arriving_->receive) fail(arriving_->receive);
  outgoing_.clear();
  leaving_.clear();
  unanswered_.clear();
  arriving_.reset();
  set_aside_.clear();
}

}  // namespace anyshard::pairs
