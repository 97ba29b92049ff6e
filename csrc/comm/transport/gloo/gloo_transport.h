// The transport that works everywhere. It has a Gloo communicator of its own, because a background
// thread on the user's would interleave with the user's calls.
#pragma once

#include "comm/device/movement.h"

namespace anyshard {

// The most bytes of a payload that ride with a header. Every rank gets every header, so this
// shrinks as the group grows.
inline int64_t room_for_payload(int64_t ranks) { return std::min<int64_t>(4096, 32768 / ranks); }

class GlooTransport final : public Transport {
 public:
  GlooTransport(c10::intrusive_ptr<c10d::Backend> backend, Patience patience);
  ~GlooTransport() override;

  [[nodiscard]] const char* name() const override { return "c10d"; }
  [[nodiscard]] bool spans_hosts() const override { return true; }
  void greet(std::span<const std::byte> header, const Send& send) override;
  [[nodiscard]] std::span<const std::byte> header_of(int64_t rank) const override;
  void deliver(const Send& send, const Receive& receive) override;
  [[nodiscard]] bool has_lost(int64_t rank) const override;
  void abandon() override;

  // Moves data without an exchange of headers, between ranks that are known to agree.
  void move(const Send& send, const Receive& receive);

 private:
  // The start of a rank's first message in a call. Its header follows, and then the payload if that
  // is small.
  struct Prefix {
    uint32_t header_bytes;
    int16_t payload_bytes;  // or kSentLater
    uint16_t overflows;     // whether any of the sender's greetings is longer than its forecast

    [[nodiscard]] int64_t payload_at() const { return 8 + (ceil_div(header_bytes, 8) * 8); }
    [[nodiscard]] int64_t length() const {
      return payload_at() + (ceil_div(std::max<int64_t>(payload_bytes, 0), 8) * 8);
    }
  };
  static constexpr int16_t kSentLater = -1;

  // Gloo must be told a message's length beforehand. So both ends expect the longest of the last
  // few greetings between them, and what does not fit takes a second exchange.
  class Forecast {
   public:
    [[nodiscard]] int64_t length() const { return std::max(kLeast, std::ranges::max(recent_)); }
    void note(int64_t length) { recent_[count_++ % recent_.size()] = std::min(length, kMost); }

   private:
    static constexpr int64_t kLeast = 40;
    static constexpr int64_t kMost = 64 << 10;
    std::array<int64_t, 8> recent_{};
    size_t count_ = 0;
  };

  // One all-to-all. To each rank it sends `sent[rank]` bytes of `outbox_[rank]`, starting at
  // `from[rank]`, and it appends what arrives to `inbox_`.
  void swap(Ints from, Sizes sent, const Sizes& received);
  void wait(c10d::Work& work) const;
  [[nodiscard]] bool a_rank_has_died() const;
  [[nodiscard]] Prefix prefix_of(int64_t rank) const;

  c10::intrusive_ptr<c10d::Backend> backend_;
  Patience patience_;
  std::vector<std::vector<std::byte>> outbox_;
  std::vector<std::vector<std::byte>> inbox_;
  std::vector<Forecast> to_send_;
  std::vector<Forecast> to_receive_;
  // Receives one byte from each rank that exits normally, which it may do while this rank is still
  // finishing their last call.
  at::Tensor goodbyes_;
  std::vector<c10::intrusive_ptr<c10d::Work>> listening_;
  bool all_fit_ = false;
  bool abandoned_ = false;
};

// Whether the connection to `rank` is known to be closed. Never waits.
bool has_lost(c10d::Backend& gloo, int64_t rank);

}  // namespace anyshard
