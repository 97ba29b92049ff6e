// Streams whose work really waits. Each has a thread, which runs a launch only when something waits
// for it or a lag has passed. So a stream that nothing waits for is always behind the others.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/Stream.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

namespace stand_in {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex kDevices = 8;

using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

inline std::atomic<std::chrono::microseconds> lag{std::chrono::milliseconds(3)};
inline std::atomic<int64_t> host_waits = 0;

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local std::array<c10::StreamId, kDevices> current_streams{};
inline thread_local bool has_launched = false;

// What went wrong in deferred work. As after a device-side assertion, the host hears of it at its
// next wait, and no work runs until then.
class Fault {
 public:
  static void set(const std::string& message) {
    const Lock lock(mutex_);
    if (!is_set_.exchange(true)) message_ = message;
  }
  static bool is_set() { return is_set_; }
  static void raise() {
    const Lock lock(mutex_);
    TORCH_CHECK(!is_set_.exchange(false), "the stand-in device failed: ", message_);
  }

 private:
  static inline std::mutex mutex_;
  static inline std::atomic<bool> is_set_ = false;
  static inline std::string& message_ = *new std::string;
};

// Kernels see neither autograd, autocast, modes nor the profiler.
struct AsKernel {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
  at::DisableRecordFunctionGuard unseen;
};

class Queue;

// A point in a stream, which is all that an event is.
struct Mark {
  Queue* queue = nullptr;
  uint64_t count = 0;

  [[nodiscard]] bool is_reached() const;
  void await() const;
};

class Queue {
 public:
  static Queue& of(c10::Stream stream) {
    const Lock lock(all_mutex_);
    Queue*& queue = all_[{stream.device_index(), stream.id()}];
    if (queue == nullptr) queue = new Queue;
    return *queue;
  }

  static std::vector<Mark> ends_on(c10::DeviceIndex device) {
    const Lock lock(all_mutex_);
    std::vector<Mark> ends;
    for (const auto& [key, queue] : all_) {
      if (key.first == device) ends.push_back(queue->end());
    }
    return ends;
  }

  void launch(std::function<void()> work) {
    const Lock lock(mutex_);
    if (launched_++ == 0) std::thread(&Queue::serve, this).detach();
    launches_.push_back({std::move(work), Clock::now(), lag.load()});
    if (launches_.size() == 1) has_news_.notify_one();
  }

  void follow(Mark mark) {
    if (mark.queue != this && !mark.is_reached()) launch([mark] { mark.await(); });
  }

  Mark end() {
    const Lock lock(mutex_);
    return {this, launched_};
  }

  void hurry(uint64_t count) {
    const Lock lock(mutex_);
    if (count > std::exchange(wanted_, std::max(wanted_, count))) has_news_.notify_one();
  }

 private:
  friend Mark;

  struct Launch {
    std::function<void()> work;
    Clock::time_point time;
    Clock::duration lag;
  };

  void serve() {
    struct Silence : c10::WarningHandler {  // the rehearsal of a kernel has given its warnings
      void process(const c10::Warning& /*warning*/) override {}
    } silence;
    const c10::WarningUtils::WarningHandlerGuard silenced(&silence);
    const AsKernel as_kernel;
    for (Lock lock(mutex_);;) {
      has_news_.wait(lock, [&] { return !launches_.empty(); });
      const auto due = launches_[0].time + launches_[0].lag;
      if (!has_news_.wait_until(lock, due, [&] { return wanted_ > done_; })) {
        const auto is_old = [&](const Launch& x) { return x.time + (x.lag / 2) <= due; };
        wanted_ = done_ + (std::ranges::find_if_not(launches_, is_old) - launches_.begin());
      }
      std::function<void()> work = std::move(launches_[0].work);
      lock.unlock();
      try {
        if (!Fault::is_set()) work();
      } catch (const c10::Error& error) {
        Fault::set(error.what_without_backtrace());
      } catch (const std::exception& error) {
        Fault::set(error.what());
      }
      work = nullptr;
      lock.lock();
      launches_.pop_front();
      if (++done_ >= least_awaited_) {
        least_awaited_ = UINT64_MAX;
        has_progressed_.notify_all();
      }
    }
  }

  static inline std::mutex all_mutex_;
  static inline auto& all_ = *new std::map<std::pair<c10::DeviceIndex, c10::StreamId>, Queue*>;

  std::mutex mutex_;
  std::condition_variable has_news_, has_progressed_;
  std::deque<Launch> launches_;
  uint64_t launched_ = 0, wanted_ = 0, least_awaited_ = UINT64_MAX;
  std::atomic<uint64_t> done_ = 0;
};

inline bool Mark::is_reached() const { return queue == nullptr || queue->done_ >= count; }

inline void Mark::await() const {
  if (is_reached()) return;
  queue->hurry(count);
  for (Lock lock(queue->mutex_); !is_reached(); queue->has_progressed_.wait(lock)) {
    queue->least_awaited_ = std::min(queue->least_awaited_, count);
  }
}

inline c10::Device resolved(c10::Device device) {
  TORCH_CHECK(device.index() < kDevices, "invalid device ordinal");
  return {kType, device.has_index() ? device.index() : current_device};
}

inline c10::Stream stream_on(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, resolved(device), id);
}

inline c10::Stream current_stream(c10::Device device) {
  return stream_on(device, current_streams[resolved(device).index()]);
}

// As torch's, the pool has 32 streams, which it hands out in turn.
inline c10::Stream pooled_stream(c10::Device device) {
  static std::atomic<c10::StreamId> count = 0;
  return stream_on(device, 1 + (count++ % 32));
}

inline Queue& current_queue(c10::Device device) {
  has_launched = true;
  return Queue::of(current_stream(device));
}

inline void host_wait(c10::ArrayRef<Mark> marks) {
  ++host_waits;
  for (const Mark& mark : marks) mark.await();
  Fault::raise();
}

}  // namespace stand_in
