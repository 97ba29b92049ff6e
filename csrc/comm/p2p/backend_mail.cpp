#include "comm/p2p/backend_mail.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/GeneratorImpl.h>

#include "comm/faults.h"
#include "comm/handshake/meeting.h"
#include "kernels/copy.h"
#include "kernels/output.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

// A lane's sender is its rank 0.
BackendMail::Payload launch_on_lane(c10d::Backend& lane, const at::Tensor& x) {
  std::vector<at::Tensor> bytes{bytes_of(region_of(x))};
  return {x, lane.getRank() == 0 ? lane.send(bytes, 1, 0) : lane.recv(bytes, 0, 0)};
}

// Memory for the next payload from `peer`, of the size that its announcement gives. The
// announcement was sent before the message that refers to it, so it has arrived.
at::Tensor room_for_next(Group& group, int64_t peer, at::Device device) {
  const auto announcement = std::make_shared<pairs::Transfer>(peer, tags::kAnnouncement);
  group.pairs().receive(announcement);
  group.pairs().wait(*announcement);
  Header header;
  read_header(header, announcement->header, peer);
  return new_output(header.shape, static_cast<at::ScalarType>(header.dtype), device);
}

}  // namespace

bool BackendMail::serves(const Group& group, at::DeviceType device) {
  return group.has_backend(device) && !backend_blocks_host(group, device);
}

void BackendMail::connect(Group& group, Lane& lane, bool sends) {
  std::packaged_task<Connection()> task([open = group.lane_opener(), name = lane.name, sends,
                                         like = group.backend(lane.device.type()),
                                         device = lane.device, is_closing = is_closing_] {
    try {
      const c10::DeviceGuard on(device);
      Connection made{open(like, name, sends, [&] { return is_closing->load(); })};
      if (made.backend) {
        made.first_payload =
            launch_on_lane(*made.backend, new_output({1}, at::kByte, device)).tensor;
      }
      return made;
    } catch (...) {
      TORCH_WARN("anyshard: messages between two ranks go through the host, since their backend ",
                 "could not connect them: ", message_of(std::current_exception()));
      return Connection();
    }
  });
  lane.connection = task.get_future().share();
  std::thread(std::move(task)).detach();
}

std::optional<BackendMail::Payload> BackendMail::send(Group& group, const at::Tensor& x,
                                                      int64_t peer, Header& header) {
  const bool captures = is_capturing(x.device());
  const std::scoped_lock lock(mutex_);
  Lane& lane = lanes_[{group.rank(), peer}];
  if (lane.name == 0) {
    TORCH_CHECK(!captures,
                "a pair's first message connects it, which a graph cannot capture. Run "
                "the step once beforehand.");
    lane.name = c10::detail::getNonDeterministicRandom() | 1;
    lane.device = x.device();
    header.checksum = lane.name;
    connect(group, lane, true);
    return std::nullopt;
  }
  while (captures && !ends_within(lane.connection, Patience::kCheckEvery))
    group.check_while_waiting();
  if (!ends_within(lane.connection) || !lane.connection.get().backend ||
      x.device() != lane.device) {
    header.checksum = lane.name;
    return std::nullopt;
  }
  Payload payload = launch_on_lane(*lane.connection.get().backend,
                                   materialized(x).clone(at::MemoryFormat::Contiguous));
  header.tally = ++lane.launched;
  const auto announcement = std::make_shared<pairs::Transfer>(peer, tags::kAnnouncement);
  header.encode(0, announcement->header);
  group.pairs().send(announcement);
  if (captures) return payload;
  while (!lane.under_way.empty() && lane.under_way[0].work->isCompleted()) {
    lane.under_way.pop_front();
  }
  return lane.under_way.emplace_back(payload);
}

std::optional<BackendMail::Payload> BackendMail::receive(Group& group, int64_t peer,
                                                         const Header& header, at::Device device) {
  if (header.checksum == 0 && header.tally == 0) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  Lane& lane = lanes_[{peer, group.rank()}];
  if (lane.name == 0 && header.checksum != 0 && serves(group, device.type())) {
    lane.name = header.checksum;
    lane.device = c10::DeviceGuard(device).current_device();
    connect(group, lane, false);
  }
  if (header.tally == 0) return std::nullopt;
  // The sender's end is connected, so this one is about to be.
  while (lane.name != 0 && !ends_within(lane.connection, Patience::kCheckEvery)) {
    group.check_while_waiting();
  }
  if (lane.name == 0 || !lane.connection.get().backend) {
    throw PeerError(text("rank ", peer, " sent through a backend that this rank cannot reach"));
  }
  while (lane.launched < header.tally) {
    const at::Tensor room = room_for_next(group, peer, lane.device);
    lane.unclaimed[++lane.launched] = launch_on_lane(*lane.connection.get().backend, room);
  }
  auto claimed = lane.unclaimed.extract(header.tally);
  if (!claimed) throw corrupt_header(peer);
  return std::move(claimed.mapped());
}

// NCCL's shutdown may wait for the other end's, so all ranks close their communicators in the same
// order.
void BackendMail::close(const Group& group, bool has_failed,
                        std::chrono::steady_clock::time_point deadline) {
  *is_closing_ = true;
  const std::scoped_lock lock(mutex_);
  for (const auto& [ends, lane] : std::exchange(lanes_, {})) {
    if (lane.name == 0 || lane.connection.wait_until(deadline) != std::future_status::ready) {
      continue;
    }
    const BackendPtr backend = lane.connection.get().backend;
    if (!backend) continue;
    const auto end = std::chrono::steady_clock::now() + group.timeout();
    try {
      while (!has_failed && !lane.under_way.empty() && !lane.under_way.back().work->isCompleted()) {
        has_failed = group.has_lost(ends.second) || std::chrono::steady_clock::now() > end;
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
      has_failed ? backend->abort() : backend->shutdown();
    } catch (...) {
      TORCH_WARN("anyshard: messages to rank ", ends.second,
                 " may not have arrived: ", message_of(std::current_exception()));
    }
  }
}

}  // namespace anyshard
