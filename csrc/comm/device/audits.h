// Checks that the ranks' GPU tensors were equal, once the GPU has computed their fingerprints (see
// late_values.h). Each such check is an audit.
//
// Audits run in the background, on a second group of the same ranks: the auditor. So every rank
// learns the outcome whatever the other ranks' own threads are doing, and one rank may read a loss
// alone.
#pragma once

#include <deque>
#include <future>

#include "comm/handshake/origin.h"

namespace anyshard {

class Audits {
 public:
  explicit Audits(std::shared_ptr<Group> auditor);
  Audits(const Audits&) = delete;
  Audits& operator=(const Audits&) = delete;
  ~Audits() = default;

  // Queues an audit of `claims`, whose copy to the host has started, and which may be null. All
  // ranks call this and `count_call` for the same collectives, while they hold the group's turn.
  void post(std::shared_ptr<const OpenClaims> claims, std::string_view caller);
  // Called once for each collective. It throws the error of an audit that nobody has waited for in
  // a long while.
  void count_call();

  // Waits until `deadline` for pending audits, and prints a warning for an error that was never
  // thrown.
  void close(std::chrono::steady_clock::time_point deadline);

 private:
  friend void await_verdicts();

  struct Audit {
    std::shared_future<void> verdict;
    std::shared_ptr<const OpenClaims> claims;
    int64_t call;
  };

  // Waits for the audits of all calls up to `last_call`, removes them, and returns the first error.
  std::exception_ptr settle(int64_t last_call);

  std::shared_ptr<Group> auditor_;
  std::mutex mutex_;
  std::deque<Audit> pending_;
  std::atomic<int64_t> calls_ = 0;
};

// Makes the audits of a new group known to `await_verdicts`.
std::shared_ptr<Audits> start_audits(std::shared_ptr<Group> auditor);

// Tells `await_verdicts` of a call that was launched before its headers were compared. That call's
// audit is queued only when its deferred check runs.
void expect_audit_from(std::shared_future<bool> deferred_check);

// Waits for the audits of all calls so far, in any group, and throws the first false claim.
// The group stays usable. The host waits for the device at most once for each stream.
void await_verdicts();

}  // namespace anyshard
