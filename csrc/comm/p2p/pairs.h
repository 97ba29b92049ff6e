// A rank's channels to the others, each made on first use.
//
// A caller that waits does the work of all channels itself for as long as bytes keep moving. Each
// channel also has a thread, which opens it, watches the other rank, and does its work otherwise.
// So a send goes on while its rank waits for something else, or computes.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "comm/p2p/channel.h"

namespace anyshard::pairs {

class Pairs {
 public:
  struct Hooks {
    // Runs on the channel's thread. If it has to wait for the other rank, it calls `pause` between
    // looks: that returns once the channel has work, and throws if it never will.
    std::function<Wire(int64_t peer, const std::function<void()>& pause)> open;
    // Told, once and under no lock, why no more transfers can be made.
    std::function<void(const std::string& reason)> on_failure;
    Patience patience;
  };

  Pairs(int64_t rank, int64_t ranks, Hooks hooks)
      : rank_(rank), ranks_(ranks), hooks_(std::move(hooks)) {}
  Pairs(const Pairs&) = delete;
  Pairs& operator=(const Pairs&) = delete;
  ~Pairs() { close({}); }

  // `send` and `receive` only queue the transfer, and do not wait for it.
  void send(const TransferPtr& transfer);
  void receive(const TransferPtr& transfer);

  // Does what can be done at once, and tells whether the transfer has ended.
  bool poll(const Transfer& transfer);
  // Waits for the transfer, and throws its error. If the timeout passes, which is the group's by
  // default, all transfers fail. If Ctrl-C ends the wait, the transfer stays pending.
  void wait(const Transfer& transfer, std::optional<std::chrono::milliseconds> timeout = {});

  // Ends all transfers with this error, now and later, and tells the other ranks.
  void fail(const std::exception_ptr& error);
  // Gives pending transfers until `deadline`, and then ends the threads.
  void close(shm::Clock::time_point deadline);
  [[nodiscard]] bool owns_this_thread();

 private:
  struct Line {
    Channel channel;
    std::thread thread = {};
    std::exception_ptr loss = {};  // why the other rank can do no more
    bool has_stalled = true;       // and woken the other rank, since this one's last progress
    shm::Clock::time_point seen_alive = {};
  };
  class Locked;

  // These need the lock.
  Line& line_to(int64_t peer);
  bool advance(Line& line);
  bool advance_all();
  void leave_unattended();
  void watch(int64_t peer, Line& line);
  void judge_losses();
  void end_all(const std::exception_ptr& error, Duplex::End how);

  void attend(const Transfer& transfer);
  void open(int64_t peer, Line& line);
  void serve(int64_t peer, Line& line);

  int64_t rank_;
  int64_t ranks_;
  Hooks hooks_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Desk desk_;
  std::map<int64_t, Line> lines_;
  int64_t receives_from_any_ = 0;
  int attendants_ = 0;  // callers that are doing the work
  int sleepers_ = 0;    // callers that have left it to the threads
  std::exception_ptr failure_;
  bool failure_is_news_ = false;
};

}  // namespace anyshard::pairs
