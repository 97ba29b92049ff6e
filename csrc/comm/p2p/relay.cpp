#include "comm/p2p/relay.h"

#include <condition_variable>
#include <thread>

#include "comm/transport/shm/slot.h"
#include "kernels/copy.h"

namespace anyshard {
namespace {

using pairs::Duplex;

class Relay {
 public:
  explicit Relay(c10::intrusive_ptr<c10d::Backend> gloo)
      : gloo_(std::move(gloo)),
        peer_(1 - gloo_->getRank()),
        sender_(&Relay::guarded, this, &Relay::send_all, std::ref(sending_)),
        receiver_(&Relay::guarded, this, &Relay::receive_all, std::ref(receiving_)) {}
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;

  // Gives the sending thread a moment to tell the other rank how the channel ended.
  ~Relay() {
    await_sender();
    stop();
    sender_.join();
    receiver_.join();
  }

  [[nodiscard]] std::byte* memory() { return reinterpret_cast<std::byte*>(memory_.data()); }
  [[nodiscard]] bool is_connected() const { return connected_; }

 private:
  // A frame starts with how many bytes follow, or with the negative of how the channel ended. Gloo
  // lets a receive be longer than its message.
  static constexpr int64_t kFrame = Duplex::kRing / 2;
  // The group's timeout is for those who wait on the channel. An idle one may stay so for ever.
  static constexpr std::chrono::hours kForEver{24 * 365 * 20};

  struct Direction {
    c10::intrusive_ptr<c10d::Work> work;
    bool has_ended = false;
  };

  void guarded(void (Relay::*body)(), Direction& direction) {
    try {
      (this->*body)();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the connection has closed
    }
    // The other rank may exit as soon as it has our last frame, which fails the receive before our
    // sending thread has recorded its success. So wait for that thread.
    if (&direction == &receiving_) await_sender();
    const std::scoped_lock lock(mutex_);
    direction.has_ended = true;
    if (&direction == &receiving_) {
      connected_ = false;
      if (ending_ != Duplex::End::Open) far_.end(ending_);
    }
    changed_.notify_all();
  }

  void await_sender() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, 5 * Patience::kCheckEvery, [&] { return sending_.has_ended; });
  }

  void stop() {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    for (const Direction* direction : {&sending_, &receiving_}) {
      if (direction->work) direction->work->abort();
    }
    far_.wake_own_side();
  }

  bool completes(Direction& direction, const c10::intrusive_ptr<c10d::Work>& work) {
    {
      const std::scoped_lock lock(mutex_);
      if (stopping_) return false;
      direction.work = work;
    }
    return work->wait(kForEver);
  }

  // Sleeps until `count()` is not zero, and returns it. Returns zero if the relay is stopping.
  template <class Count>
  int64_t await(Count count) {
    while (!stopping_) {
      const uint32_t wakes = far_.wakes();
      far_.set_need(Duplex::Need::AtProgress);
      if (const int64_t bytes = count(); bytes != 0) return bytes;
      far_.nap(wakes);
    }
    return 0;
  }

  void send_all() {
    const at::Tensor frame = at::empty({8 + kFrame}, at::kByte);
    std::byte* data = region_of(frame).data;
    for (int64_t word = 1; word > 0;) {
      word = await([&] {
        const auto end = static_cast<int64_t>(far_.far_end());
        const int64_t bytes = std::min(far_.available(), kFrame);
        return bytes > 0 ? bytes : -end;
      });
      const int64_t bytes = std::max<int64_t>(word, 0);
      shm::store(data, word);
      far_.read(data + 8, bytes);
      std::vector<at::Tensor> sent{frame.narrow(0, 0, 8 + bytes)};
      if (word == 0 || !completes(sending_, gloo_->send(sent, peer_, 0))) return;
      far_.release();
      far_.wake_far_side_if(Duplex::Need::WhenStuck);
    }
  }

  void receive_all() {
    std::vector<at::Tensor> frame{at::empty({8 + kFrame}, at::kByte)};
    const std::byte* data = region_of(frame[0]).data;
    while (completes(receiving_, gloo_->recv(frame, peer_, 0))) {
      const auto word = shm::load<int64_t>(data);
      if (word <= 0 || word > kFrame) {
        ending_ = word == -static_cast<int64_t>(Duplex::End::Left) ? Duplex::End::Left
                                                                   : Duplex::End::Failed;
        return;
      }
      for (int64_t done = 0; done < word;) {
        const int64_t bytes = std::min(word - done, await([&] { return far_.room(); }));
        if (bytes == 0) return;
        far_.write(data + 8 + done, bytes);
        far_.publish();
        far_.wake_far_side_if(Duplex::Need::WhenStuck);
        done += bytes;
      }
    }
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  int peer_;
  std::vector<uint64_t> memory_ = std::vector<uint64_t>(Duplex::kBytes / 8);
  Duplex far_{memory(), 1, 0};
  Duplex::End ending_ = Duplex::End::Open;  // as the other rank told it
  std::atomic<bool> connected_ = true;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  Direction sending_;
  Direction receiving_;
  std::thread sender_;
  std::thread receiver_;
};

}  // namespace

pairs::Wire relayed_wire(c10::intrusive_ptr<c10d::Backend> gloo) {
  const auto relay = std::make_shared<Relay>(std::move(gloo));
  return {{relay->memory(), 0, 1}, [relay] { return relay->is_connected(); }, /*is_relayed=*/true};
}

}  // namespace anyshard
