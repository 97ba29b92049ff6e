#include "comm/transport/gloo/gloo_transport.h"

#include <bit>
#include <cstring>

#include "comm/faults.h"
#include "kernels/copy.h"
#include "kernels/cpu/copy_cpu.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

// No message is ever sent with this tag.
constexpr int kSilentTag = 0x616E7973;
constexpr int kGoodbyeTag = kSilentTag + 1;

constexpr uint32_t kMostHeaderBytes = uint32_t{1} << 30;

at::Tensor zero_bytes(int64_t bytes) {
  const c10::InferenceMode lasting(false);  // these outlive the call that made them
  return at::zeros({bytes}, at::kByte);
}

c10::intrusive_ptr<c10d::Work> receive_silence(c10d::Backend& gloo, int64_t rank) {
  std::vector<at::Tensor> buffer{zero_bytes(1)};
  return gloo.recv(buffer, static_cast<int>(rank), kSilentTag);
}

// Runs `operation` and ignores its error, which can only mean that the connection is closed.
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
      outbox_(backend_->getSize()),
      inbox_(backend_->getSize()),
      to_send_(backend_->getSize()),
      to_receive_(backend_->getSize()),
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
    // A rank that exited normally has sent a goodbye byte, which Gloo delivers before it reports
    // the closed connection.
    if (peer != backend_->getRank() && has_lost(peer) &&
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
      // Each probe of the connections leaves a receive pending for good, so probe less and less
      // often in a long wait.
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

bool GlooTransport::has_lost(int64_t rank) const { return anyshard::has_lost(*backend_, rank); }

GlooTransport::Prefix GlooTransport::prefix_of(int64_t rank) const {
  Prefix prefix{};
  std::memcpy(&prefix, inbox_[rank].data(), sizeof(prefix));
  return prefix;
}

void GlooTransport::swap(Ints from, Sizes sent, const Sizes& received) {
  at::Tensor out = zero_bytes(sum(sent));
  at::Tensor in = zero_bytes(sum(received));
  std::byte* at = region_of(out).data;
  for (size_t peer = 0; peer < sent.size(); at += sent[peer++]) {
    const int64_t length = std::min(sent[peer], std::ssize(outbox_[peer]) - from[peer]);
    if (length > 0) std::memcpy(at, &outbox_[peer][from[peer]], length);
  }
  Sizes splits = received;  // Gloo empties the lists
  wait(*backend_->alltoall_base(in, out, splits, sent, {.timeout = patience_.timeout()}));
  at = region_of(in).data;
  for (size_t peer = 0; peer < received.size(); at += received[peer++]) {
    inbox_[peer].insert(inbox_[peer].end(), at, at + received[peer]);
  }
}

void GlooTransport::greet(std::span<const std::byte> header, const Send& send) {
  const int64_t rank = backend_->getRank();
  const int64_t ranks = backend_->getSize();
  all_fit_ = send.largest(rank) <= room_for_payload(ranks);
  const auto prefix_for = [&](int64_t peer, bool overflows) {
    return Prefix{static_cast<uint32_t>(header.size()),
                  all_fit_ ? static_cast<int16_t>(send.piece(peer).size()) : kSentLater, overflows};
  };
  Sizes sent(ranks), received(ranks), unsent(ranks), awaited(ranks);
  for (int64_t peer = 0; peer < ranks; ++peer) {
    if (peer == rank) continue;
    const int64_t length = prefix_for(peer, false).length();
    sent[peer] = to_send_[peer].length();
    received[peer] = to_receive_[peer].length();
    unsent[peer] = std::max<int64_t>(length - sent[peer], 0);
    to_send_[peer].note(length);
  }
  bool overflows = sum(unsent) > 0;
  for (int64_t peer = 0; peer < ranks; ++peer) {
    if (peer == rank) continue;
    const Prefix prefix = prefix_for(peer, overflows);
    const Region& piece = send.piece(peer);
    inbox_[peer].clear();
    outbox_[peer].assign(prefix.length(), {});
    std::byte* greeting = outbox_[peer].data();
    std::memcpy(greeting, &prefix, sizeof(prefix));
    std::ranges::copy(header, greeting + sizeof(prefix));
    cpu::pack(greeting + prefix.payload_at(), piece.data, piece.blocks, 0,
              all_fit_ ? piece.size() : 0);
  }
  swap(Sizes(ranks), sent, received);
  for (int64_t peer = 0; peer < ranks; ++peer) {
    if (peer == rank) continue;
    const Prefix prefix = prefix_of(peer);
    awaited[peer] = std::max<int64_t>(prefix.length() - received[peer], 0);
    if (prefix.header_bytes > kMostHeaderBytes || prefix.payload_bytes < kSentLater ||
        (awaited[peer] > 0 && prefix.overflows == 0)) {
      throw corrupt_header(peer);
    }
    to_receive_[peer].note(prefix.length());
    all_fit_ = all_fit_ && prefix.payload_bytes != kSentLater;
    overflows = overflows || prefix.overflows != 0;
  }
  if (overflows) swap(sent, unsent, awaited);
}

std::span<const std::byte> GlooTransport::header_of(int64_t rank) const {
  return {inbox_[rank].data() + sizeof(Prefix), prefix_of(rank).header_bytes};
}

void GlooTransport::move(const Send& send, const Receive& receive) {
  const Flight flight =
      launch({*backend_, patience_.timeout(), /*uses_own_collectives=*/false}, send, receive);
  for (const auto& work : flight.works) wait(*work);
  flight.finish();
}

void GlooTransport::deliver(const Send& send, const Receive& receive) {
  if (!all_fit_) {
    move(send, receive);
    return;
  }
  const int64_t rank = backend_->getRank();
  Sizes sizes(backend_->getSize());
  for (int64_t peer = 0; peer < std::ssize(sizes); ++peer) {
    if (peer != rank) sizes[peer] = prefix_of(peer).payload_bytes;
  }
  const at::Tensor payloads = at::empty({sum(sizes)}, at::kByte);
  std::vector<Region> arrived = consecutive(payloads, sizes);
  for (int64_t peer = 0; peer < std::ssize(sizes); ++peer) {
    if (peer == rank) continue;
    cpu::unpack(arrived[peer].data, arrived[peer].blocks, 0,
                inbox_[peer].data() + prefix_of(peer).payload_at(), sizes[peer]);
  }
  place_arrivals(std::move(arrived), rank, send, receive);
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
