#include "comm/p2p/pairs.h"

#include <sched.h>

#include <utility>

#include "comm/faults.h"

namespace anyshard::pairs {
namespace {

using Need = Duplex::Need;
using End = Duplex::End;
using shm::Clock;

// A transfer wakes the other rank's thread only once it has been stuck this long. That rank may
// have posted its own side and be about to wait, and then needs no waking.
constexpr std::chrono::microseconds kStuckAfter{50};

Wire wire_to_itself() {
  const auto memory = std::make_shared<std::vector<uint64_t>>(Duplex::kBytes / 8);
  return {{reinterpret_cast<std::byte*>(memory->data()), 0, 0}, [memory] { return true; }};
}

}  // namespace

// Holds the lock, and afterwards runs what must not run under it. To free a transfer's tensors may
// take the GIL, whose holder may be waiting for the lock.
class Pairs::Locked {
 public:
  explicit Locked(Pairs& pairs) : lock(pairs.mutex_), pairs_(pairs) {}
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked() {
    const std::vector<TransferPtr> ended = std::exchange(pairs_.desk_.ended, {});
    const auto failure = std::exchange(pairs_.failure_is_news_, false) ? pairs_.failure_ : nullptr;
    lock.unlock();
    if (failure) {
      try {
        std::rethrow_exception(failure);
      } catch (const std::exception& error) {
        pairs_.hooks_.on_failure(error.what());
      }
    }
    if (!ended.empty() || failure) pairs_.changed_.notify_all();
    for (const TransferPtr& transfer : ended) transfer->on_end();
  }

  std::unique_lock<std::mutex> lock;

 private:
  Pairs& pairs_;
};

Pairs::Line& Pairs::line_to(int64_t peer) {
  auto found = lines_.find(peer);
  if (found == lines_.end()) {
    found = lines_.emplace(peer, Line{{peer, peer == rank_, desk_}}).first;
    Line& line = found->second;
    if (peer == rank_) {
      line.channel.wire = wire_to_itself();
    } else {
      line.thread = std::thread(&Pairs::serve, this, peer, std::ref(line));
    }
  }
  if (!found->second.channel.wire) changed_.notify_all();  // its thread may have paused
  found->second.has_stalled = false;
  return found->second;
}

void Pairs::send(const TransferPtr& transfer) {
  const Locked locked(*this);
  if (failure_) std::rethrow_exception(failure_);
  Line& line = line_to(transfer->peer);
  line.channel.send(transfer);
  // Check that the receiver is alive, since a small message would fit into a dead rank's buffer
  // without any error.
  if (line.channel.wire && !transfer->awaits_reply) watch(transfer->peer, line);
  judge_losses();
  advance(line);
  leave_unattended();
  if (line.channel.wire && line.channel.has_unwritten()) line.channel.wire->duplex.wake_own_side();
}

void Pairs::receive(const TransferPtr& transfer) {
  const Locked locked(*this);
  if (failure_) std::rethrow_exception(failure_);
  std::vector<Line*> sources;
  if (transfer->peer != kAnyRank) {
    sources.push_back(&line_to(transfer->peer));
  } else {
    // A receive from any rank starts its search at a different rank each time, so that a busy
    // sender cannot starve the others.
    const int64_t first = receives_from_any_++ % (ranks_ - 1);
    for (int64_t i = 0; i < ranks_ - 1; ++i) {
      sources.push_back(&line_to((rank_ + 1 + ((first + i) % (ranks_ - 1))) % ranks_));
    }
  }
  if (std::ranges::none_of(sources, [&](Line* line) { return line->channel.offer(transfer); })) {
    desk_.receives.push_back(transfer);
  }
  for (Line* line : sources) advance(*line);
  leave_unattended();
  judge_losses();
}

bool Pairs::advance(Line& line) {
  if (failure_ || !line.channel.has_work()) return false;
  try {
    if (!line.channel.advance()) return false;
    // A rank that sends to itself has no thread for that channel, so the caller moves the bytes.
    while (!line.thread.joinable() && line.channel.advance()) {
    }
    line.has_stalled = false;
  } catch (...) {
    end_all(std::current_exception(), End::Failed);
  }
  return true;
}

bool Pairs::advance_all() {
  bool moved = false;
  for (auto& [peer, line] : lines_) moved = advance(line) || moved;
  return moved;
}

// Called when no caller is polling any more. It asks each channel to wake its thread on progress,
// and then polls once more, since the other rank may have acted just before.
void Pairs::leave_unattended() {
  for (auto& [peer, line] : lines_) {
    if (!line.channel.wire) continue;
    const Duplex& duplex = line.channel.wire->duplex;
    if (attendants_ == 0 && line.channel.has_work() && duplex.need() == Need::Nothing) {
      duplex.set_need(Need::WhenStuck);
    }
    advance(line);
    if (!line.channel.has_work()) {
      duplex.set_need(Need::Nothing);
    } else if (attendants_ == 0 && sleepers_ > 0 && duplex.need() != Need::AtProgress) {
      duplex.wake_own_side();
    }
  }
}

void Pairs::watch(int64_t peer, Line& line) {
  const Wire& wire = *line.channel.wire;
  if (line.loss) return;
  const auto now = Clock::now();
  try {
    bool alive = true;
    if (now - line.seen_alive >= Patience::kCheckEvery) {
      line.seen_alive = now;
      alive = wire.is_alive();
    }
    const End end = wire.duplex.far_end();
    if (end == End::Failed) throw rank_has_failed(peer);
    if (end == End::Left || !alive) throw rank_is_gone(peer);
  } catch (const PeerError&) {
    line.loss = std::current_exception();
  }
}

// Fails the transfers that need a rank that is gone. What that rank wrote before it left is read
// first. A receive from any rank fails only if a rank died, or all have left.
void Pairs::judge_losses() {
  int64_t lost = 0;
  for (auto& [peer, line] : lines_) {
    if (!line.loss || failure_) continue;
    if (line.channel.has_unwritten()) end_all(line.loss, End::Failed);
    while (advance(line)) {
    }
    const auto& wire = line.channel.wire;
    const bool crashed = wire && wire->duplex.far_end() != End::Left;
    const bool ends_any = (crashed || ++lost == ranks_ - 1) && line.channel.has_work();
    if (line.channel.is_relied_on() || ends_any) end_all(line.loss, End::Failed);
  }
}

void Pairs::end_all(const std::exception_ptr& error, End how) {
  if (failure_) return;
  failure_ = error;
  failure_is_news_ = how == End::Failed;
  for (TransferPtr& receive : std::exchange(desk_.receives, {})) {
    receive->error = error;
    receive->ended_ = true;
    desk_.ended.push_back(std::move(receive));
  }
  for (auto& [peer, line] : lines_) {
    line.channel.end_all(error);
    if (!line.channel.wire) continue;
    line.channel.wire->duplex.end(how);
    line.channel.wire->duplex.wake_own_side();
  }
  changed_.notify_all();
}

void Pairs::fail(const std::exception_ptr& error) {
  const Locked locked(*this);
  end_all(error, End::Failed);
}

bool Pairs::poll(const Transfer& transfer) {
  if (transfer.has_ended()) return true;
  const Locked locked(*this);
  advance_all();
  return transfer.has_ended();
}

void Pairs::attend(const Transfer& transfer) {
  {
    const Locked locked(*this);
    ++attendants_;
    for (auto& [peer, line] : lines_) {
      if (line.channel.wire) line.channel.wire->duplex.set_need(Need::Nothing);
    }
  }
  Clock::time_point idle_since;
  Clock::duration idle{};
  for (int spins = 0; !transfer.has_ended() && idle < shm::kYieldFor; ++spins) {
    {
      const Locked locked(*this);
      if (advance_all()) spins = 0;
      for (auto& [peer, line] : lines_) {
        if (spins > shm::kSpins && idle > kStuckAfter && line.channel.wire &&
            line.channel.has_work() && !std::exchange(line.has_stalled, true)) {
          line.channel.wire->duplex.wake_far_side_if(Need::WhenStuck);
        }
      }
    }
    if (spins < shm::kSpins) {
      idle = {};
      shm::relax();
      continue;
    }
    if (spins == shm::kSpins) idle_since = Clock::now();
    sched_yield();
    idle = Clock::now() - idle_since;
  }
  const Locked locked(*this);
  --attendants_;
  if (!transfer.has_ended()) ++sleepers_;
  leave_unattended();
  if (!transfer.has_ended()) --sleepers_;
}

void Pairs::wait(const Transfer& transfer, std::optional<std::chrono::milliseconds> timeout) {
  if (!transfer.has_ended()) attend(transfer);
  for (const auto start = transfer.has_ended() ? Clock::time_point() : Clock::now();
       !transfer.has_ended();) {
    const auto limit = timeout ? *timeout : hooks_.patience.timeout();
    {
      Locked locked(*this);
      ++sleepers_;
      leave_unattended();
      if (desk_.ended.empty()) {
        changed_.wait_for(locked.lock, Patience::kCheckEvery, [&] { return transfer.has_ended(); });
      }
      --sleepers_;
      const auto waited =
          std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - start);
      if (!transfer.has_ended() && waited >= limit) {
        const std::string who =
            transfer.peer == kAnyRank ? "a message from any rank" : text("rank ", transfer.peer);
        end_all(std::make_exception_ptr(missed_the_timeout(who, limit)), End::Failed);
      }
    }
    if (!transfer.has_ended()) hooks_.patience.check();
  }
  if (!transfer.error) return;
  // Another thread may have failed without having called `on_failure` yet. Releasing `locked`
  // calls it, so the caller's next call fails too.
  const Locked locked(*this);
  failure_is_news_ = failure_is_news_ || transfer.error == failure_;
  std::rethrow_exception(transfer.error);
}

void Pairs::open(int64_t peer, Line& line) {
  const auto pause = [&] {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return failure_ || line.channel.has_work(); });
    if (failure_) throw PeerError("the group is unusable");
  };
  try {
    Wire wire = hooks_.open(peer, pause);
    const Locked locked(*this);
    if (failure_) wire.duplex.end(End::Failed);
    line.channel.wire = std::move(wire);
  } catch (...) {
    const Locked locked(*this);
    line.loss = std::current_exception();
    judge_losses();
  }
}

void Pairs::serve(int64_t peer, Line& line) {
  open(peer, line);
  if (!line.channel.wire) return;
  const Duplex& duplex = line.channel.wire->duplex;
  while (true) {
    const uint32_t wakes = duplex.wakes();
    {
      const Locked locked(*this);
      if (failure_) return;
      if (line.channel.has_work()) {
        if (attendants_ == 0) {
          duplex.set_need(Need::AtProgress);
          if (advance(line)) continue;
          if (!std::exchange(line.has_stalled, true)) duplex.wake_far_side_if(Need::WhenStuck);
        }
        watch(peer, line);
        judge_losses();
      } else {
        duplex.set_need(Need::Nothing);
      }
    }
    duplex.nap(wakes);
  }
}

void Pairs::close(Clock::time_point deadline) {
  {
    Locked locked(*this);
    const auto is_idle = [&] {
      return std::ranges::none_of(lines_,
                                  [](auto& each) { return each.second.channel.has_work(); });
    };
    changed_.wait_until(locked.lock, deadline, is_idle);
    end_all(std::make_exception_ptr(std::runtime_error("this process group has been destroyed")),
            End::Left);
  }
  // No lock is needed here, since no channel is added after a failure.
  for (auto& [peer, line] : lines_) {
    if (line.thread.joinable()) line.thread.join();
  }
  std::map<int64_t, Line> closed;
  const Locked locked(*this);
  closed.swap(lines_);
}

bool Pairs::owns_this_thread() {
  const Locked locked(*this);
  return std::ranges::any_of(
      lines_, [](auto& each) { return each.second.thread.get_id() == std::this_thread::get_id(); });
}

}  // namespace anyshard::pairs
