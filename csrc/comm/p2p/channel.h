// The messages between this rank and one other, as bytes on a Duplex. Nothing here waits or locks.
//
// A message that no receive has asked for stays in the ring, which holds up its sender. Only when
// this rank needs something that may lie behind it is it set aside, in this rank's own memory.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <optional>

#include "comm/p2p/duplex.h"
#include "comm/p2p/transfer.h"

namespace anyshard::pairs {

struct Wire {
  Duplex duplex;
  std::function<bool()> is_alive;  // of the other rank. It also keeps the memory mapped.
  // Whether the far side is a thread of this process, which forwards the bytes. They are then on
  // their way only once it has released them.
  bool is_relayed = false;
};

// What all of a rank's channels share.
struct Desk {
  std::list<TransferPtr> receives;  // that no message has matched yet, in the order posted
  std::vector<TransferPtr> ended;   // whose `on_end` has yet to be called
};

class Channel {
 public:
  Channel(int64_t peer, bool is_own_rank, Desk& desk)
      : peer_(peer), is_own_rank_(is_own_rank), desk_(desk) {}

  void send(TransferPtr transfer);
  // Completes `receive` from the earliest buffered message that has its tag. Returns false if there
  // is none.
  bool offer(const TransferPtr& receive);

  // Moves at most a ring's worth each way, and tells whether anything moved.
  bool advance();

  [[nodiscard]] bool has_work() const { return wants_input() || !leaving_.empty(); }
  [[nodiscard]] bool has_unwritten() const { return !outgoing_.empty(); }
  // Whether any pending transfer needs this particular rank. A receive from any rank does not,
  // since another could complete it.
  [[nodiscard]] bool is_relied_on() const;
  void end_all(const std::exception_ptr& error);

  std::optional<Wire> wire;

 private:
  struct Envelope {
    int64_t tag;
    int64_t
        number;  // positive if the message awaits a reply, and the negative of that in the reply
    int64_t header_bytes;
    int64_t payload_bytes;
  };
  struct Outgoing {
    Envelope envelope;
    TransferPtr transfer;  // the send, or the receive that is replying
    std::string objection;
    int64_t done = 0;
  };
  struct Incoming {
    Envelope envelope;
    std::vector<std::byte> header;
    int64_t done = 0;  // of the header, and then of the payload
    bool has_header = false;
    TransferPtr receive;
    std::byte* to = nullptr;
    std::unique_ptr<std::byte[]> aside;
  };

  [[nodiscard]] bool is_awaited(bool or_any_rank) const;
  [[nodiscard]] bool wants_input() const;
  bool write();
  bool read();
  // Reads some of the message that is arriving, and gives how many bytes that was.
  int64_t read_some(int64_t available);
  void header_arrived(Incoming& message);
  void assign(Incoming& message, const TransferPtr& receive);
  void end_part(TransferPtr transfer);

  int64_t peer_;
  bool is_own_rank_;
  Desk& desk_;
  int64_t numbered_ = 0;
  std::deque<Outgoing> outgoing_;
  std::deque<std::pair<uint64_t, TransferPtr>> leaving_;  // with the count of bytes at their end
  std::map<int64_t, TransferPtr> unanswered_;
  std::optional<Incoming> arriving_;
  std::list<Incoming> set_aside_;
};

}  // namespace anyshard::pairs
