// Runs a group's calls one at a time, in the order issued. The call that is running "holds the
// turn". A synchronous call runs on its caller's thread, and asynchronous ones on a worker that
// starts with the first of them.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace anyshard {

class SerialQueue {
 public:
  SerialQueue() = default;
  SerialQueue(const SerialQueue&) = delete;
  SerialQueue& operator=(const SerialQueue&) = delete;
  ~SerialQueue() { stop(); }

  // Waits for every earlier call, then holds the turn until `release`. While it waits it calls
  // `check`, which may throw.
  void acquire(const std::function<void()>& check);
  void release();

  // `job` must not throw.
  void submit(std::function<void()> job, const void* key = nullptr);

  // Runs the job with this key on the calling thread, if it is next in the queue and no other is
  // running. That saves a hand-over to the worker.
  void help(const void* key);

  [[nodiscard]] bool held_by_this_thread();

  // Ends the worker, once it has run every job.
  void stop();

 private:
  void work();
  void run_next(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<std::function<void()>, const void*>> jobs_;
  std::thread::id holder_;
  int waiting_ = 0;  // in `acquire`
  bool stopping_ = false;
  std::thread worker_;
};

}  // namespace anyshard
