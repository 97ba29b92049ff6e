#include "comm/pairs/backend_mail.h"

#include "comm/faults.h"
#include "comm/meeting.h"
#include "kernels/copy.h"
#include "kernels/output.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

// Apart from the tags that a user is likely to choose. Only Gloo reads it.
constexpr int kPayloadTag = 0x616E7975;

int64_t announcement_tag(bool batched) { return tags::kAnnouncement + (batched ? 1 : 0); }

// It was sent before the message that it is for, so it has arrived.
at::Tensor room_for_next(Group& group, int64_t peer, std::optional<at::Device> device,
                         bool batched) {
  const auto announcement = std::make_shared<pairs::Transfer>(peer, announcement_tag(batched));
  group.pairs().receive(announcement);
  group.pairs().wait(*announcement);
  Header header;
  read_header(header, announcement->header, peer);
  const auto type = static_cast<at::DeviceType>(header.device);
  return new_output(header.shape, static_cast<at::ScalarType>(header.dtype),
                    device && device->type() == type ? *device : group.own_device(type));
}

}  // namespace

BackendMail::Launch::Launch(std::vector<c10::intrusive_ptr<c10d::Work>> works,
                            std::vector<at::Tensor> tensors, bool blocks_host)
    : works_(std::move(works)), tensors_(std::move(tensors)) {
  if (!blocks_host) return;
  // Gloo's sends and receives cannot be polled, nor waited for a little at a time.
  std::packaged_task<void()> task([works = works_] {
    for (const auto& work : works) work->wait();
  });
  on_host_ = task.get_future().share();
  std::thread(std::move(task)).detach();
}

bool BackendMail::Launch::has_ended() const {
  if (!on_host_.valid())
    return std::ranges::all_of(works_, [](auto& w) { return w->isCompleted(); });
  return on_host_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void BackendMail::Launch::wait(Group& group) const {
  if (!on_host_.valid()) {
    for (const auto& work : works_) work->wait();
    return;
  }
  while (on_host_.wait_for(Patience::kCheckEvery) != std::future_status::ready) {
    group.check_while_waiting();
  }
  try {
    on_host_.get();
  } catch (const std::exception& error) {
    group.abandon_soon(backend_gave_up(error).what());
    throw backend_gave_up(error);
  }
}

void BackendMail::announce(Group& group, Header& header, int64_t peer, bool batched) {
  const std::scoped_lock lock(mutex_);
  header.tally = ++lanes_[{peer, batched}].announced;
  const auto announcement = std::make_shared<pairs::Transfer>(peer, announcement_tag(batched));
  header.encode(0, announcement->header);
  group.pairs().send(announcement);
}

void BackendMail::launch(Group& group, Payload* sent, Payload* received,
                         std::optional<at::Device> device, bool batched) {
  const std::scoped_lock lock(mutex_);
  std::vector<Payload*> payloads;
  if (sent != nullptr) payloads.push_back(sent);
  Lane* lane = received != nullptr ? &lanes_[{received->peer, batched}] : nullptr;
  while (lane != nullptr && lane->launched < received->number) {
    Payload next{received->peer, 0, room_for_next(group, received->peer, device, batched)};
    payloads.push_back(&(lane->unclaimed[++lane->launched] = std::move(next)));
  }
  c10::intrusive_ptr<c10d::Backend> coalescing;
  std::vector<c10::intrusive_ptr<c10d::Work>> works;
  std::vector<at::Tensor> tensors;
  bool blocks_host = false;
  for (const Payload* payload : payloads) {
    const at::Device place = payload->tensor.device();
    const auto backend = group.backend(place.type());
    if (!place.is_cpu()) group.remember_device(place);
    blocks_host = blocks_host || backend_blocks_host(group, place);
    if (batched && !coalescing && backend->supportsCoalescing()) {
      coalescing = backend;
      backend->startCoalescing();
    }
    std::vector<at::Tensor> bytes{bytes_of(region_of(payload->tensor))};
    const auto peer = static_cast<int>(payload->peer);
    const int tag = kPayloadTag + (batched ? 1 : 0);
    auto work = payload == sent ? backend->send(bytes, peer, tag) : backend->recv(bytes, peer, tag);
    if (backend != coalescing) works.push_back(std::move(work));
    tensors.push_back(bytes[0]);
  }
  if (coalescing) works.push_back(coalescing->endCoalescing());
  std::erase(works, nullptr);
  const auto launch = std::make_shared<Launch>(std::move(works), std::move(tensors), blocks_host);
  for (Payload* payload : payloads) payload->launch = launch;
  if (lane == nullptr) return;
  auto claimed = lane->unclaimed.extract(received->number);
  if (!claimed) throw PeerError(text("rank ", received->peer, " sent a corrupt header"));
  *received = std::move(claimed.mapped());
}

void BackendMail::clear() {
  const std::scoped_lock lock(mutex_);
  lanes_.clear();
}

}  // namespace anyshard
