#include "comm/device/audits.h"

#include <ATen/EmptyTensor.h>

#include <ranges>

#include "comm/collectives/collectives.h"

namespace anyshard {
namespace {

// The host waits for a comparison that is this many calls old. It is seldom that far ahead of its
// GPU, so the wait is usually free.
constexpr int64_t kMostUnsettled = 128;

struct AllAudits {
  std::mutex mutex;
  std::vector<std::weak_ptr<Audits>> of_groups;
  std::vector<std::shared_future<bool>> deferred_checks;
};

AllAudits& all_audits() {
  static auto* const all = new AllAudits;
  return *all;
}

void audit(Group& auditor, const OpenClaims* claims, const std::string& caller) {
  const auto check = [&] { auditor.check_while_waiting(); };
  Call call{.collective = Collective::Compare,
            .x = at::detail::empty_cpu({}, at::kByte),
            .caller = caller,
            .origin = {.digest = 1},
            .on_host = true};
  try {
    auditor.transport();
    if (claims != nullptr) call.claims = std::make_shared<OpenClaims>(claims->as_arrived(check));
  } catch (...) {
    call.problem = std::current_exception();
  }
  auditor.check_usable();
  Meeting meeting(auditor, call, Pace::InStep);
  meet(meeting, call);
}

}  // namespace

Audits::Audits(std::shared_ptr<Group> auditor) : auditor_(std::move(auditor)) {}

void Audits::post(std::shared_ptr<const OpenClaims> claims, std::string_view caller) {
  const auto task = std::make_shared<std::packaged_task<void()>>(
      [auditor = auditor_.get(), claims, name = std::string(caller)] {
        audit(*auditor, claims.get(), name);
      });
  const std::scoped_lock lock(mutex_);
  pending_.push_back({task->get_future().share(), std::move(claims), calls_});
  auditor_->submit([task] { (*task)(); });
}

std::exception_ptr Audits::settle(int64_t last_call) {
  std::vector<Audit> due;
  {
    const std::scoped_lock lock(mutex_);
    for (size_t i = 0; i < pending_.size() && pending_[i].call <= last_call; ++i) {
      due.push_back(pending_[i]);
    }
  }
  const auto check = [&] {
    check_interrupt();
    auditor_->check_usable();
  };
  // Wait for the newest first, since the older ones have then arrived too.
  for (const Audit& audit : std::views::reverse(due)) {
    if (ends_within(audit.verdict) || !audit.claims) continue;
    for (const LatePtr& late : audit.claims->late()) {
      if (is_capturing(late->device())) return nullptr;
      late->await(check);
    }
  }
  std::exception_ptr first;
  for (const Audit& audit : due) {
    while (!ends_within(audit.verdict, Patience::kCheckEvery)) check();
    try {
      audit.verdict.get();
    } catch (...) {
      if (!first) first = std::current_exception();
    }
  }
  const std::scoped_lock lock(mutex_);
  while (!due.empty() && !pending_.empty() && pending_[0].call <= due.back().call) {
    pending_.pop_front();
  }
  return first;
}

void Audits::count_call() {
  if (const std::exception_ptr verdict = settle(++calls_ - kMostUnsettled)) {
    settle(calls_);  // one error is enough
    std::rethrow_exception(verdict);
  }
}

void Audits::close(std::chrono::steady_clock::time_point deadline) {
  std::deque<Audit> left;
  {
    const std::scoped_lock lock(mutex_);
    left.swap(pending_);
  }
  try {
    for (const Audit& audit : left) {
      if (audit.verdict.wait_until(deadline) == std::future_status::ready) audit.verdict.get();
    }
  } catch (const MismatchError& error) {
    TORCH_WARN("anyshard: ", error.what());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a rank has left first
  }
  auditor_->close();
}

std::shared_ptr<Audits> start_audits(std::shared_ptr<Group> auditor) {
  auto audits = std::make_shared<Audits>(std::move(auditor));
  const std::scoped_lock lock(all_audits().mutex);
  std::erase_if(all_audits().of_groups, [](const auto& each) { return each.expired(); });
  all_audits().of_groups.push_back(audits);
  return audits;
}

void expect_audit_from(std::shared_future<bool> deferred_check) {
  const std::scoped_lock lock(all_audits().mutex);
  std::erase_if(all_audits().deferred_checks, [](const auto& each) { return ends_within(each); });
  all_audits().deferred_checks.push_back(std::move(deferred_check));
}

void await_verdicts() {
  std::unique_lock lock(all_audits().mutex);
  const std::vector<std::shared_future<bool>> deferred_checks = all_audits().deferred_checks;
  lock.unlock();
  for (const auto& deferred_check : deferred_checks) {
    while (!ends_within(deferred_check, Patience::kCheckEvery)) check_interrupt();
  }
  lock.lock();
  const std::vector<std::weak_ptr<Audits>> of_groups = all_audits().of_groups;
  lock.unlock();
  std::exception_ptr first;
  for (const auto& each : of_groups) {
    const std::shared_ptr<Audits> audits = each.lock();
    const std::exception_ptr verdict = audits ? audits->settle(INT64_MAX) : nullptr;
    if (!first) first = verdict;
  }
  if (first) std::rethrow_exception(first);
}

}  // namespace anyshard
