// anyshard's state for one process group.
#pragma once

#include <atomic>
#include <memory>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <unordered_map>

#include "comm/call.h"
#include "comm/device/audits.h"
#include "comm/p2p/backend_mail.h"
#include "comm/p2p/pairs.h"
#include "comm/serial_queue.h"
#include "comm/transport/links.h"
#include "comm/transport/transport.h"
#include "kernels/fingerprint.h"

namespace anyshard {

// Throws if the user has pressed Ctrl-C. The bindings set it.
inline void (*check_interrupt)() = [] {};
// Rethrows the current exception if `check_interrupt` threw it. The bindings set it.
inline void (*rethrow_if_interrupt)() = [] {};

// The value of ANYSHARD_TRANSPORT. The rendezvous checks that all ranks have the same valid one.
std::string_view wished_transport();

class Group : public std::enable_shared_from_this<Group> {
 public:
  // The Python functions by which ranks connect to each other. The first connects the whole group,
  // at its first collective. The second connects this rank to one other, for sends and receives.
  // The third connects the group's auditor: see device/audits.h.
  struct Rendezvous {
    std::function<Links(Group&)> of_all;
    std::function<Links(Group&, int64_t peer, const std::function<void()>& pause)> of_pair;
    std::function<Links(Group&)> of_auditor;
    BackendMail::Open of_lane;
  };

  // Without a process group there is one rank.
  Group(c10::intrusive_ptr<c10d::ProcessGroup> process_group, Rendezvous rendezvous);
  // For anyshard's own backend, which is made before its process group. All ranks must connect
  // before any makes a call: those of one host then have their channels in its segment.
  Group(int64_t rank, int64_t size, std::chrono::milliseconds timeout, Rendezvous rendezvous);
  // Gives such a group its process group, through which it finds the backends of other devices,
  // such as NCCL.
  void attach(c10::intrusive_ptr<c10d::ProcessGroup> process_group);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  [[nodiscard]] int64_t rank() const { return rank_; }
  [[nodiscard]] int64_t size() const { return size_; }

  // Gives each call an id that is the same on all ranks, since they issue the same calls. Calls
  // that exchange nothing count only in the low bits, which the next real call resets. So a rank
  // that made an extra one is back in step after that.
  CallId next_call() { return calls_ = (calls_ | (kLocalCalls - 1)) + 1; }
  CallId next_local_call() { return ++calls_; }
  static constexpr CallId kLocalCalls = CallId{1} << 20;

  template <class Body>
  auto in_turn(const Body& body) {
    check_process();
    if (borrower_ == std::this_thread::get_id()) {
      const Borrower none(*this, {});
      return body();
    }
    queue_->acquire(check_interrupt);
    const auto release = [](SerialQueue* queue) { queue->release(); };
    const std::unique_ptr<SerialQueue, decltype(release)> turn(queue_.get());
    return body();
  }
  // See SerialQueue::submit and SerialQueue::help.
  void submit(std::function<void()> job, const void* key = nullptr);
  void help(const void* key) {
    check_process();
    queue_->help(key);
  }
  // Runs `body` between two queued calls. Any calls that `body` makes run at once, and are not
  // queued. The caller must hold the turn.
  template <class Body>
  void lend_turn(Body body) {
    const Borrower this_thread(*this, std::this_thread::get_id());
    body();
  }
  // Waits for the asynchronous calls, unless this thread is in one.
  void await_pending();

  // Sends and receives do not wait in the queue of collectives.
  pairs::Pairs& pairs() {
    check_process();
    return *pairs_;
  }
  BackendMail backend_mail;
  [[nodiscard]] BackendMail::Open lane_opener() const { return rendezvous_.of_lane; }
  std::atomic<CallId> messages_sent = 0;

  [[nodiscard]] std::chrono::milliseconds timeout() const;
  // Only for anyshard's own torch.distributed backend. Any other group uses its backend's timeout.
  void set_timeout(std::chrono::milliseconds timeout) { own_timeout_ = timeout; }

  // Releases the threads, the transport and the process group. Pending calls get a moment to end.
  void close();

  void check_usable() const;
  // Called while waiting for NCCL or Gloo. It throws after Ctrl-C, and once another rank has
  // abandoned the group.
  void check_while_waiting();
  // Makes every later call fail, with this reason. Only the first reason is kept.
  void retire(const std::string& reason, bool is_mismatch = false);
  // `abandon`, for a caller that may not hold the turn.
  void abandon_soon(const std::string& reason);

  // Whether tensors on this device go through the group's own backend, and not the transport.
  [[nodiscard]] bool backend_carries(at::Device device) const;
  [[nodiscard]] bool has_backend(at::DeviceType device) const;
  [[nodiscard]] bool has_lost(int64_t rank) const;
  [[nodiscard]] c10::intrusive_ptr<c10d::Backend> backend(at::DeviceType device) const;

  // Whether headers cross a network. On one host, comparing them takes less time than a GPU launch,
  // so it is never deferred.
  [[nodiscard]] bool spans_hosts() const { return spans_hosts_; }
  // Whether a synchronous call may be launched before its headers are compared. It says no at
  // regular intervals, which limits how many checks can be pending.
  bool may_go_ahead() { return spans_hosts_ && ++chances_to_go_ahead_ % kMostAhead != 0; }

  // This rank's device of a type: the one that the group is bound to, or else the last that it
  // used, or else the calling thread's current one.
  [[nodiscard]] at::Device own_device(at::DeviceType type) const;
  void remember_device(at::Device device) { last_device_ = device; }
  // One for all the group's asynchronous calls, so that they end in the order issued.
  c10::Stream side_stream(at::Device device);

  // The remaining members may be used only while holding the turn: see serial_queue.h.
  Transport& transport();
  // Called for each collective whose headers agreed. It may throw the error of an earlier audit.
  void audit(const Call& call, bool has_late_values);
  // Retires the group, and wakes the ranks that wait for this one.
  void abandon(const std::string& reason);
  [[nodiscard]] Patience patience();
  // Replaces the group's timeout for the call that has the turn.
  std::optional<std::chrono::milliseconds> call_timeout;

  // False for the placeholder group of one rank that is used where nothing needs exchanging.
  // anyshard.trace() and the profiler leave its calls out.
  bool is_real = true;
  // The name by which an operator finds this group: see python/anyshard/_ranks/groups.py.
  std::string name;

  // Set within anyshard.accumulate, where the ranks of this group may be doing different work.
  std::atomic<bool> is_barred = false;
  void check_not_barred() const;
  // The backward pass that last made a call.
  std::atomic<int> last_backward = -1;

  // Each parameter's fingerprint on this rank when the ranks last found it equal but for rounding.
  // Later checks measure drift from there.
  std::unordered_map<uint64_t, Fingerprint::Lanes> accepted_parameters;

  // Kept between calls, so that a small call allocates little.
  std::vector<Header> headers;
  std::vector<std::byte> encoded_header;

 private:
  static constexpr int64_t kMostAhead = 64;

  // Within its scope, this thread's calls need no turn.
  struct Borrower {
    Borrower(Group& group, std::thread::id thread)
        : group(group), before(group.borrower_.exchange(thread)) {}
    Borrower(const Borrower&) = delete;
    Borrower& operator=(const Borrower&) = delete;
    ~Borrower() { group.borrower_ = before; }
    Group& group;
    std::thread::id before;
  };

  void check_process() const;
  void check_open() const;
  std::unique_ptr<pairs::Pairs> make_pairs();
  pairs::Wire wire_to(int64_t peer, const std::function<void()>& pause);

  c10::intrusive_ptr<c10d::ProcessGroup> process_group_;
  int64_t rank_;
  int64_t size_;
  int forks_;
  bool is_backend_ = false;
  std::atomic<std::chrono::milliseconds> own_timeout_{};
  Rendezvous rendezvous_;
  Links links_;  // what a backend's channels need of them
  std::unique_ptr<Transport> transport_;
  std::shared_ptr<Audits> audits_;  // from the first call that has late values
  std::unique_ptr<SerialQueue> queue_ = std::make_unique<SerialQueue>();
  std::unique_ptr<pairs::Pairs> pairs_ = make_pairs();
  std::atomic<std::thread::id> borrower_;
  std::mutex closing_;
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
