#include "comm/device/backend_route.h"

#include "comm/faults.h"
#include "kernels/copy.h"
#include "layout/errors.h"

namespace anyshard {

bool backend_blocks_host(const Group& group, at::Device device) {
  return device.is_cpu() || group.backend(device.type())->getBackendName() == "gloo";
}

BackendRoute::BackendRoute(Group& group, const at::Tensor& input, const at::Tensor& result,
                           bool async)
    : group_(group),
      backend_(group.size() > 1 ? group.backend(result.device().type()) : nullptr),
      blocks_host_(backend_ && backend_blocks_host(group, result.device())) {
  if (result.is_cpu() || result.is_meta()) return;
  group.remember_device(result.device());
  if (!async) return;
  side_.emplace(group.side_stream(result.device()));
  side_->use(input);
  side_->use(result);
}

std::optional<c10::Stream> BackendRoute::stream() const {
  return side_ ? std::optional(side_->stream()) : std::nullopt;
}

void BackendRoute::deliver(const Send& send, const Receive& receive) {
  land();
  const c10::OptionalStreamGuard on_side(stream());
  if (!backend_) copy(receive.piece(0), send.piece(0));
  flight_ = backend_ ? launch({*backend_}, send, receive) : Flight();
}

void BackendRoute::all_reduce(const Region& x, const Region& result, Op op) {
  land();
  const c10::OptionalStreamGuard on_side(stream());
  flight_ = launch_all_reduce({*backend_}, x, result, op);
}

void BackendRoute::land() {
  if (!flight_) return;
  const Flight flight = *std::exchange(flight_, std::nullopt);
  const c10::OptionalStreamGuard on_side(stream());
  for (const auto& work : flight.works) wait(*work);
  flight.finish();
  if (side_) side_->mark_end();
}

// Given a timeout, NCCL's wait would block the host. Gloo's blocks anyway, and leaves the work
// running when it times out, so short waits can watch for Ctrl-C and for a failure of the group.
void BackendRoute::wait(c10d::Work& work) const {
  if (!blocks_host_) {
    work.wait();
    return;
  }
  using Clock = std::chrono::steady_clock;
  constexpr auto kSlice = 5 * Patience::kCheckEvery;
  while (true) {
    const auto start = Clock::now();
    try {
      work.wait(kSlice);
      return;
    } catch (const std::exception& error) {
      group_.check_while_waiting();
      if (Clock::now() - start < kSlice) throw backend_gave_up(error);
    }
  }
}

}  // namespace anyshard
