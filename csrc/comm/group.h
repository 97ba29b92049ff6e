// anyshard's state for one process group.
#pragma once

#include <atomic>
#include <memory>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "comm/header.h"
#include "comm/transport.h"
#include "comm/turns.h"

namespace anyshard {

// Throws if the user has pressed Ctrl-C. The bindings set it.
inline void (*check_interrupt)() = [] {};
// Rethrows the current exception if that threw it. The bindings set it too.
inline void (*rethrow_if_interrupt)() = [] {};

class Group : public std::enable_shared_from_this<Group> {
 public:
  // Agrees on a transport with the other ranks. It runs in the first call's turn.
  using Connect = std::function<std::unique_ptr<Transport>(Group&)>;

  // Without a process group there is one rank.
  Group(c10::intrusive_ptr<c10d::ProcessGroup> process_group, Connect connect);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  [[nodiscard]] int64_t rank() const { return rank_; }
  [[nodiscard]] int64_t size() const { return size_; }

  // Ranks issue the same calls, so counting names them alike. Calls that exchange nothing are
  // counted since the last that did: a rank that made one too many is back in step after that.
  CallId next_call() { return calls_ = (calls_ | (kLocalCalls - 1)) + 1; }
  CallId next_local_call() { return ++calls_; }
  static constexpr CallId kLocalCalls = CallId{1} << 20;

  template <class Body>
  auto in_turn(Body body) {
    check_process();
    turns_->acquire(check_interrupt);
    const auto release = [](Turns* turns) { turns->release(); };
    const std::unique_ptr<Turns, decltype(release)> turn(turns_.get());
    return body();
  }
  void submit(std::function<void()> job);

  // Releases the worker, the transport and the process group. Pending calls get a moment to end.
  void close();

  void check_usable() const;
  // For a wait on the backend: also throws after Ctrl-C, and once another rank has given up.
  void check_while_waiting();
  // Makes every later call fail, with this reason. Only the first reason is kept.
  void retire(const std::string& reason, bool is_mismatch = false);
  // `abandon`, for a caller that may not hold the turn.
  void abandon_soon(const std::string& reason);

  // Whether tensors on this device go through the group's own backend, and not the transport.
  [[nodiscard]] bool backend_carries(at::Device device) const;
  [[nodiscard]] bool has_backend(at::DeviceType device) const;
  [[nodiscard]] c10::intrusive_ptr<c10d::Backend> backend(at::DeviceType device) const;

  // Whether headers cross a network. On one host, to compare them costs less than a launch.
  [[nodiscard]] bool spans_hosts() const { return spans_hosts_; }
  // Asked once for each synchronous call that could. It says no now and then, which bounds how many
  // calls await their review.
  bool may_go_ahead() { return spans_hosts_ && ++chances_to_go_ahead_ % kMostAhead != 0; }

  // This rank's device of a type: the one that the group is bound to, or else the last that it
  // used, or else the calling thread's current one.
  [[nodiscard]] at::Device own_device(at::DeviceType type) const;
  void remember_device(at::Device device) { last_device_ = device; }
  // One for all the group's asynchronous calls, so that they end in the order issued.
  c10::Stream side_stream(at::Device device);

  // The rest is for the holder of the turn.
  Transport& transport();
  // Retires the group, and wakes the ranks that wait for this one.
  void abandon(const std::string& reason);
  [[nodiscard]] Patience patience();
  [[nodiscard]] bool has_lost(int64_t rank) const;

  // False for a group of one that only stands in where nothing is to be exchanged. Traces and the
  // profiler leave its calls out.
  bool is_real = true;

  // The backward pass that last made a call.
  std::atomic<int> last_backward = -1;

  // Kept between calls, so that a small call allocates little.
  std::vector<Header> headers;
  std::vector<std::byte> encoded_header;

 private:
  static constexpr int64_t kMostAhead = 64;

  void check_process() const;
  void check_open() const;
  [[nodiscard]] std::chrono::milliseconds timeout() const;

  c10::intrusive_ptr<c10d::ProcessGroup> process_group_;
  int64_t rank_;
  int64_t size_;
  int forks_;
  Connect connect_;
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<Turns> turns_ = std::make_unique<Turns>();
  std::atomic<CallId> calls_ = 0;
  std::atomic<bool> closed_ = false;
  std::atomic<bool> retired_ = false;
  std::once_flag retiring_;
  std::exception_ptr failure_;

  // Set with the transport.
  std::atomic<bool> connected_ = false;
  std::atomic<bool> spans_hosts_ = false;
  bool cpu_by_backend_ = false;

  std::atomic<int64_t> chances_to_go_ahead_ = 0;
  std::atomic<at::Device> last_device_ = at::Device(at::kCPU);
  std::optional<c10::Stream> side_stream_;
};

}  // namespace anyshard
