// Runs a group's calls one at a time, in the order issued. A synchronous call runs on its caller's
// thread, and asynchronous ones on a worker that starts with the first of them.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace anyshard {

class Turns {
 public:
  Turns() = default;
  Turns(const Turns&) = delete;
  Turns& operator=(const Turns&) = delete;
  ~Turns() { stop(); }

  // Waits for every earlier call, then holds the turn until `release`. While it waits it calls
  // `check`, which may throw.
  void acquire(const std::function<void()>& check);
  void release();

  // `job` must not throw.
  void submit(std::function<void()> job);

  [[nodiscard]] bool held_by_this_thread();

  // Ends the worker, once it has run every job.
  void stop();

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  std::thread::id holder_;
  bool stopping_ = false;
  std::thread worker_;
};

}  // namespace anyshard
