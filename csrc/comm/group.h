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

  // The rest is for the holder of the turn.
  Transport& transport();
  void check_usable() const;
  void abandon(const std::string& reason);
  [[nodiscard]] Patience patience();
  [[nodiscard]] c10::intrusive_ptr<c10d::Backend> backend(at::DeviceType device) const;
  [[nodiscard]] bool has_lost(int64_t rank) const;

  // False for a group of one that only stands in where nothing is to be exchanged. Traces and the
  // profiler leave its calls out.
  bool is_real = true;

  // Kept between calls, so that a small call allocates little.
  std::vector<Header> headers;
  std::vector<std::byte> encoded_header;

 private:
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
  std::string failure_;
};

}  // namespace anyshard
