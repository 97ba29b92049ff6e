#include "comm/serial_queue.h"

#include <stdexcept>

#include "comm/transport/transport.h"

namespace anyshard {

void SerialQueue::acquire(const std::function<void()>& check) {
  std::unique_lock lock(mutex_);
  if (holder_ == std::this_thread::get_id()) {
    throw std::runtime_error(
        "a collective was called while this thread waits in another on the same group, as from a "
        "signal handler. Let the handler set a flag instead.");
  }
  const auto free = [&] { return holder_ == std::thread::id() && jobs_.empty(); };
  while (!free()) {
    ++waiting_;
    const bool is_free = changed_.wait_for(lock, Patience::kCheckEvery, free);
    --waiting_;
    if (is_free) break;
    lock.unlock();
    check();
    lock.lock();
  }
  holder_ = std::this_thread::get_id();
}

void SerialQueue::release() {
  {
    const std::scoped_lock lock(mutex_);
    holder_ = {};
    if (jobs_.empty() && waiting_ == 0 && !stopping_) return;  // an idle worker may sleep on
  }
  changed_.notify_all();
}

void SerialQueue::submit(std::function<void()> job, const void* key) {
  {
    const std::scoped_lock lock(mutex_);
    if (stopping_) throw std::runtime_error("this process group has been destroyed");
    if (!worker_.joinable()) worker_ = std::thread(&SerialQueue::work, this);
    jobs_.emplace_back(std::move(job), key);
  }
  changed_.notify_all();
}

void SerialQueue::help(const void* key) {
  std::unique_lock lock(mutex_);
  if (jobs_.empty() || jobs_.front().second != key || holder_ != std::thread::id()) return;
  run_next(lock);
  release();
}

void SerialQueue::run_next(std::unique_lock<std::mutex>& lock) {
  const auto job = std::move(jobs_.front().first);
  jobs_.pop_front();
  holder_ = std::this_thread::get_id();
  lock.unlock();  // for the job, and because freeing its tensors may take the GIL
  job();
}

bool SerialQueue::held_by_this_thread() {
  const std::scoped_lock lock(mutex_);
  return holder_ == std::this_thread::get_id();
}

void SerialQueue::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return jobs_.empty() ? stopping_ : holder_ == std::thread::id(); });
    if (jobs_.empty()) return;
    run_next(lock);
    release();
    lock.lock();
  }
}

void SerialQueue::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (worker_.joinable()) worker_.join();
}

}  // namespace anyshard
