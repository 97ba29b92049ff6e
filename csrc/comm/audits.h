// Compares the late values of a group's claims, once the device has sent them.
//
// That happens in the background, in a second group of the same ranks: the auditor. So every rank
// gets the verdict whatever the others' own threads are doing, and one may read a loss alone.
#pragma once

#include <deque>
#include <future>

#include "comm/origin.h"

namespace anyshard {

class Audits {
 public:
  explicit Audits(std::shared_ptr<Group> auditor);
  Audits(const Audits&) = delete;
  Audits& operator=(const Audits&) = delete;
  ~Audits() = default;

  // These two are for the holder of the group's turn, and all ranks call them for the same calls.
  // `claims` have been fetched, and may be null.
  void post(std::shared_ptr<const OpenClaims> claims, std::string_view caller);
  // For each call. It throws a verdict that nobody has asked for in a long while.
  void count_call();

  // Gives pending audits until `deadline`, and warns of a verdict that was never thrown.
  void close(std::chrono::steady_clock::time_point deadline);

 private:
  friend void await_verdicts();

  struct Audit {
    std::shared_future<void> verdict;
    std::shared_ptr<const OpenClaims> claims;
    int64_t call;
  };

  // Removes those of the calls up to this one, once they have ended, and gives the first's error.
  std::exception_ptr settle(int64_t last_call);

  std::shared_ptr<Group> auditor_;
  std::mutex mutex_;
  std::deque<Audit> pending_;
  std::atomic<int64_t> calls_ = 0;
};

// Makes the audits of a new group known to `await_verdicts`.
std::shared_ptr<Audits> start_audits(std::shared_ptr<Group> auditor);

// For a synchronous call that went ahead with late values. Its audit is posted only by its review.
void expect_audit_from(std::shared_future<bool> review);

// Waits for the audits of all calls so far, in any group, and throws the first false claim.
// The group stays usable. The host waits for the device at most once for each stream.
void await_verdicts();

}  // namespace anyshard
