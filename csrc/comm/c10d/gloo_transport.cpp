#include "comm/c10d/gloo_transport.h"

#include <bit>
#include <cstring>

#include "comm/header.h"
#include "kernels/copy.h"
#include "kernels/cpu/copy_cpu.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

// No message is ever sent with this tag.
constexpr int kSilentTag = 0x616E7973;
constexpr int kGoodbyeTag = kSilentTag + 1;

// Every call sends a slot to every rank, so the room for a payload shrinks as the group grows.
int64_t room_for_payload(int64_t ranks) { return std::min<int64_t>(4096, 32768 / ranks); }

int64_t aligned(int64_t bytes) { return ceil_div(bytes, 16) * 16; }

at::Tensor zero_bytes(int64_t bytes) {
  const c10::InferenceMode lasting(false);  // these outlive the call that made them
  return at::zeros({bytes}, at::kByte);
}

c10::intrusive_ptr<c10d::Work> receive_silence(c10d::Backend& gloo, int64_t rank) {
  std::vector<at::Tensor> buffer{zero_bytes(1)};
  return gloo.recv(buffer, static_cast<int>(rank), kSilentTag);
}

// For operations that only a closed connection makes fail.
template <class Operation>
void attempt(Operation operation) {
  try {
    operation();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

GlooTransport::GlooTransport(c10::intrusive_ptr<c10d::Backend> backend, Patience patience)
    : backend_(std::move(backend)),
      patience_(std::move(patience)),
      slot_bytes_(aligned(int64_t{sizeof(Prefix)} + Header::capacity(backend_->getSize()) +
                          room_for_payload(backend_->getSize()))),
      outbox_(zero_bytes(slot_bytes_ * backend_->getSize())),
      inbox_(zero_bytes(slot_bytes_ * backend_->getSize())),
      goodbyes_(zero_bytes(backend_->getSize())) {
  for (int peer = 0; peer < backend_->getSize(); ++peer) {
    if (peer == backend_->getRank()) continue;
    std::vector<at::Tensor> buffer{byte_view(goodbyes_, peer, 1)};
    attempt([&] { listening_.push_back(backend_->recv(buffer, peer, kGoodbyeTag)); });
  }
}

GlooTransport::~GlooTransport() {
  if (abandoned_) {
    std::ignore = backend_.release();  // its destructor would wait for any forgotten send
    return;
  }
  std::vector<at::Tensor> goodbye{at::ones({1}, at::kByte)};
  for (int peer = 0; peer < backend_->getSize(); ++peer) {
    if (peer == backend_->getRank()) continue;
    attempt([&] { backend_->send(goodbye, peer, kGoodbyeTag)->wait(5 * Patience::kCheckEvery); });
  }
}

bool GlooTransport::a_rank_has_died() const {
  for (int64_t peer = 0; peer < backend_->getSize(); ++peer) {
    // Gloo's thread writes the goodbye, if any, before it sees the connection close.
    if (peer != backend_->getRank() && has_lost(*backend_, peer) &&
        goodbyes_.const_data_ptr<uint8_t>()[peer] == 0) {
      return true;
    }
  }
  return false;
}

// Gloo ends the operation itself at the timeout. The short waits are for Ctrl-C, and because Gloo
// forgets a send whose connection fails part of the way through.
void GlooTransport::wait(c10d::Work& work) const {
  bool doomed = false;
  for (uint64_t waits = 1; !work.isCompleted(); ++waits) {
    try {
      work.wait(5 * Patience::kCheckEvery);
    } catch (const std::exception&) {
      if (work.isCompleted()) break;
      patience_.check();
      if (doomed) throw PeerError("a rank is gone: it was killed, or failed in this call");
      // Each look leaves a receive pending, so in a long wait they get rarer.
      doomed = waits % 8 == 0 && (waits < 64 || std::has_single_bit(waits)) && a_rank_has_died();
    }
  }
  try {
    work.wait();
  } catch (const std::exception& error) {
    throw PeerError(text("a rank is gone, or missed the group's timeout of ",
                         std::chrono::duration<double>(patience_.timeout()).count(),
                         " s. Gloo does not tell which, and says: ", error.what()));
  }
}

GlooTransport::Prefix GlooTransport::prefix_of(int64_t rank) const {
  Prefix prefix{};
  std::memcpy(&prefix, region_of(inbox_).data + (rank * slot_bytes_), sizeof(prefix));
  return prefix;
}

void GlooTransport::greet(std::span<const std::byte> header, const Send& send) {
  const int64_t rank = backend_->getRank();
  const int64_t ranks = backend_->getSize();
  const int64_t payload_at = aligned(int64_t{sizeof(Prefix)} + std::ssize(header));
  const bool fits = payload_at + send.largest(rank) <= slot_bytes_;
  for (int64_t peer = 0; peer < ranks; ++peer) {
    std::byte* slot = region_of(outbox_).data + (peer * slot_bytes_);
    const Region& piece = send.piece(peer);
    const int64_t bytes = fits && peer != rank ? piece.size() : 0;
    const Prefix prefix{std::ssize(header), fits ? bytes : kSentLater};
    std::memcpy(slot, &prefix, sizeof(prefix));
    std::ranges::copy(header, slot + sizeof(prefix));
    cpu::pack(slot + payload_at, piece.data, piece.blocks, 0, bytes);
  }
  Sizes equal;
  wait(*backend_->alltoall_base(inbox_, outbox_, equal, equal, {.timeout = patience_.timeout()}));
  all_fit_ = true;
  for (int64_t peer = 0; peer < ranks; ++peer) {
    const auto [header_bytes, payload_bytes] = prefix_of(peer);
    if (header_bytes < 0 || header_bytes > Header::capacity(ranks) || payload_bytes < kSentLater ||
        payload_bytes > slot_bytes_ - aligned(int64_t{sizeof(Prefix)} + header_bytes)) {
      throw PeerError(text("rank ", peer, " sent a corrupt header"));
    }
    all_fit_ = all_fit_ && payload_bytes != kSentLater;
  }
}

std::span<const std::byte> GlooTransport::header_of(int64_t rank) const {
  return {region_of(inbox_).data + (rank * slot_bytes_) + sizeof(Prefix),
          static_cast<size_t>(prefix_of(rank).header_bytes)};
}

void GlooTransport::deliver(const Send& send, const Receive& receive) {
  if (!all_fit_) {
    const Flight flight =
        launch({*backend_, patience_.timeout(), /*uses_own_collectives=*/false}, send, receive);
    for (const auto& work : flight.works) wait(*work);
    flight.finish();
    return;
  }
  const int64_t rank = backend_->getRank();
  std::vector<Region> arrived;
  for (int64_t peer = 0; peer < backend_->getSize(); ++peer) {
    const auto [header_bytes, payload_bytes] = prefix_of(peer);
    if (peer != rank && payload_bytes != receive.piece(peer).size()) {
      throw PeerError(text("rank ", peer, " did not send what its header says"));
    }
    const int64_t offset = (peer * slot_bytes_) + aligned(int64_t{sizeof(Prefix)} + header_bytes);
    arrived.push_back(region_of(inbox_, Blocks::range(offset, payload_bytes)));
  }
  arrived[rank] = send.piece(rank);
  at::Tensor packed;
  if (receive.kernel != nullptr && !arrived[rank].blocks.contiguous()) {
    packed = at::empty({arrived[rank].size()}, at::kByte);
    copy(region_of(packed), arrived[rank]);
    arrived[rank] = region_of(packed);
  }
  place(arrived, receive);
}

// A receive that times out closes all of a Gloo communicator's connections, which fails both this
// rank's pending operations and the peers'. It needs one connection that is still open.
void GlooTransport::abandon() {
  abandoned_ = true;
  for (int64_t peer = 0; peer < backend_->getSize(); ++peer) {
    if (peer == backend_->getRank()) continue;
    attempt([&] { receive_silence(*backend_, peer)->wait(std::chrono::milliseconds(1)); });
  }
}

// Posting a receive on a closed connection throws. On an open one it stays pending, harmlessly.
bool has_lost(c10d::Backend& gloo, int64_t rank) {
  try {
    receive_silence(gloo, rank);
    return false;
  } catch (const std::exception&) {
    return true;
  }
}

}  // namespace anyshard
