#include "comm/group.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <pthread.h>

#include "comm/transport/gloo/gloo_transport.h"
#include "kernels/dispatch.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

constexpr std::chrono::seconds kGraceAtClose{2};

// Counts the forks since the first group was made, so that a child process can be recognised
// without calling getpid, which is a system call.
int forks_so_far() {
  static int forks = 0;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

bool wishes_backend() { return wished_transport() == "backend"; }

}  // namespace

std::string_view wished_transport() {
  const char* wish = std::getenv("ANYSHARD_TRANSPORT");  // NOLINT(concurrency-mt-unsafe)
  return wish != nullptr && *wish != '\0' ? wish : "auto";
}

Group::Group(c10::intrusive_ptr<c10d::ProcessGroup> process_group, Rendezvous rendezvous)
    : process_group_(std::move(process_group)),
      rank_(process_group_ ? process_group_->getRank() : 0),
      size_(process_group_ ? process_group_->getSize() : 1),
      forks_(forks_so_far()),
      rendezvous_(std::move(rendezvous)) {
  headers.resize(size_);
}

Group::Group(int64_t rank, int64_t size, std::chrono::milliseconds timeout, Rendezvous rendezvous)
    : rank_(rank),
      size_(size),
      forks_(forks_so_far()),
      is_backend_(true),
      own_timeout_(timeout),
      rendezvous_(std::move(rendezvous)) {
  headers.resize(size_);
}

void Group::attach(c10::intrusive_ptr<c10d::ProcessGroup> process_group) {
  if (!closed_ && !process_group_) process_group_ = std::move(process_group);
}

std::unique_ptr<pairs::Pairs> Group::make_pairs() {
  const auto open = [this](int64_t peer, const std::function<void()>& pause) {
    return wire_to(peer, pause);
  };
  const auto on_failure = [this](const std::string& reason) { abandon_soon(reason); };
  const Patience patience{[this] { return timeout(); }, [] { check_interrupt(); }};
  return std::make_unique<pairs::Pairs>(rank_, size_,
                                        pairs::Pairs::Hooks{open, on_failure, patience});
}

pairs::Wire Group::wire_to(int64_t peer, const std::function<void()>& pause) {
  std::optional<pairs::Wire> wire;
  if (is_backend_) wire = wire_within_host(links_, rank_, peer);
  if (!wire) return wire_over(rendezvous_.of_pair(*this, peer, pause), rank_ < peer ? 0 : 1);
  // A rank that fails before it has opened its end of the channel reports that only in the group's
  // shared memory, so look there too.
  wire->is_alive = [this, is_alive = std::move(wire->is_alive)] {
    transport_->check_peers();
    return is_alive();
  };
  return *std::move(wire);
}

Group::~Group() { close(); }

void Group::submit(std::function<void()> job, const void* key) {
  check_process();
  if (borrower_ == std::this_thread::get_id()) {
    in_turn(job);
  } else {
    queue_->submit(std::move(job), key);
  }
}

void Group::await_pending() {
  if (forks_ == forks_so_far() && !queue_->held_by_this_thread()) in_turn([] {});
}

void Group::close() {
  if (forks_ != forks_so_far()) {
    // In a forked child the threads and connections belong to the parent, so leak these and do not
    // join or close them.
    std::ignore = queue_.release();
    std::ignore = pairs_.release();
    std::ignore = new std::shared_ptr(std::move(audits_));
    std::ignore = transport_.release();
    std::ignore = process_group_.release();
    return;
  }
  if (queue_->held_by_this_thread() || pairs_->owns_this_thread()) {
    // A signal handler or the garbage collector got here from inside a call, which still uses all
    // of this. The call fails at its next check, and the group is kept until the process ends.
    closed_ = true;
    std::ignore = new std::shared_ptr<Group>(shared_from_this());
    return;
  }
  c10::intrusive_ptr<c10d::ProcessGroup> process_group;
  const auto deadline = std::chrono::steady_clock::now() + kGraceAtClose;
  const std::scoped_lock lock(closing_);
  backend_mail.close(*this, retired_, deadline);
  pairs_->close(deadline);
  queue_->acquire([&] { closed_ = closed_ || std::chrono::steady_clock::now() > deadline; });
  closed_ = true;
  connected_ = false;
  if (audits_) std::exchange(audits_, nullptr)->close(deadline);
  transport_.reset();
  links_ = {};
  rendezvous_ = {};
  // Keep the process group alive until this function ends: destroying it may destroy anyshard's
  // backend, which calls this function again.
  process_group = std::move(process_group_);
  queue_->release();
  queue_->stop();
}

Transport& Group::transport() {
  check_usable();
  if (!transport_) {
    cpu_by_backend_ = wishes_backend();
    const Links links = rendezvous_.of_all(*this);
    transport_ = transport_over(links, rank_, patience());
    if (is_backend_) links_ = {links.hosts, links.segment, {}, links.watch};
    spans_hosts_ = transport_->spans_hosts();
    connected_ = true;
  }
  return *transport_;
}

void Group::audit(const Call& call, bool has_late_values) {
  if (audits_) audits_->count_call();
  if (!has_late_values) return;
  if (!audits_) {
    audits_ =
        start_audits(std::make_shared<Group>(process_group_, Rendezvous{rendezvous_.of_auditor}));
  }
  audits_->post(call.claims, call.name());
}

void Group::check_usable() const {
  check_process();
  check_open();
  if (retired_) std::rethrow_exception(failure_);
}

void Group::check_not_barred() const {
  TORCH_CHECK(!is_barred,
              "within anyshard.accumulate the ranks may make different passes, so they cannot meet "
              "in a collective along the fully sharded mesh dimension. Call it after the block, "
              "where step.loss has the mean loss. Use fully sharded weights within a forward.");
}

void Group::check_while_waiting() {
  check_interrupt();
  check_usable();
  if (queue_->held_by_this_thread() && transport_) transport_->check_peers();
}

void Group::retire(const std::string& reason, bool is_mismatch) {
  std::call_once(retiring_, [&] {
    const std::string message =
        text("an earlier call left this group unusable, so make a new one: ", reason);
    failure_ = is_mismatch ? std::make_exception_ptr(MismatchError(message))
                           : std::make_exception_ptr(PeerError(message));
    retired_ = true;
  });
}

void Group::abandon(const std::string& reason) {
  retire(reason);
  if (transport_) transport_->abandon();
  pairs_->fail(failure_);
}

void Group::abandon_soon(const std::string& reason) {
  retire(reason);
  if (closed_) return;
  try {
    submit([this, reason] { abandon(reason); });
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): it has closed meanwhile
  }
}

Patience Group::patience() {
  const auto check = [this] {
    check_interrupt();
    check_usable();
  };
  return {[this] { return call_timeout ? *call_timeout : timeout(); }, check};
}

bool Group::backend_carries(at::Device device) const {
  if (is_backend_ && device.is_cpu()) return false;
  if (!has_cpu_kernels(device)) return true;
  return size_ > 1 && (connected_ ? cpu_by_backend_ : wishes_backend());
}

bool Group::has_backend(at::DeviceType device) const {
  return process_group_ &&
         std::ranges::any_of(process_group_->getDeviceTypes(),
                             [&](const at::Device& each) { return each.type() == device; });
}

at::Device Group::own_device(at::DeviceType type) const {
  const auto bound = process_group_ ? process_group_->getBoundDeviceId() : std::nullopt;
  if (bound && bound->type() == type) return *bound;
  const at::Device last = last_device_;
  return last.type() == type ? last : at::Device(type);
}

c10::Stream Group::side_stream(at::Device device) {
  if (!side_stream_ || side_stream_->device() != device) {
    side_stream_ = c10::impl::VirtualGuardImpl(device.type())
                       .getStreamFromGlobalPool(device, /*isHighPriority=*/true);
  }
  return *side_stream_;
}

c10::intrusive_ptr<c10d::Backend> Group::backend(at::DeviceType device) const {
  return process_group_->getBackend(device);
}

bool Group::has_lost(int64_t rank) const {
  if (connected_ && links_.watch) return anyshard::has_lost(*links_.watch, rank);
  if (connected_ && (is_backend_ || !has_backend(at::kCPU))) return transport_->has_lost(rank);
  if (!has_backend(at::kCPU)) return false;
  // Probe Gloo's own connections. Under TORCH_DISTRIBUTED_DEBUG=DETAIL its wrapper would count the
  // probe as a collective that the other ranks missed.
  const auto gloo = backend(at::kCPU);
  return gloo->getBackendName() == "gloo" && c10d::debug_level() != c10d::DebugLevel::Detail &&
         anyshard::has_lost(*gloo, rank);
}

void Group::check_process() const {
  TORCH_CHECK(forks_ == forks_so_far(),
              "a forked process, such as a DataLoader worker, is not a rank and cannot call "
              "collectives. Call them in the process that made the group.");
}

void Group::check_open() const { TORCH_CHECK(!closed_, "this process group has been destroyed"); }

// Read each time, since the user may change it.
std::chrono::milliseconds Group::timeout() const {
  if (is_backend_) return own_timeout_;
  for (const at::DeviceType device : {at::kCPU, at::getAccelerator().value_or(at::kCPU)}) {
    if (has_backend(device)) {
      try {
        return backend(device)->getBackendOptions()->timeout;
      } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a backend without options
      }
    }
  }
  return kBackendDefaultTimeout;
}

}  // namespace anyshard
