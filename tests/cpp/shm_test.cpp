// Threads play the ranks here, so that ThreadSanitizer sees both sides of the protocol.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <random>
#include <thread>

#include "comm/faults.h"
#include "comm/serial_queue.h"
#include "comm/transport/shm/segment.h"
#include "comm/transport/shm/shm_transport.h"
#include "layout/errors.h"

namespace anyshard::shm {
namespace {

using namespace std::chrono_literals;
using Bytes = std::vector<std::byte>;

// Runs body(rank, transport) on each rank, and gives each rank's PeerError, if any. A rank counts
// as alive until its body ends, and the last one for good if `last_lives`.
template <class Body>
std::vector<std::string> on_ranks(int64_t ranks, Body body, std::chrono::milliseconds timeout = 60s,
                                  bool last_lives = false) {
  const auto segment = Segment::create("test", ShmTransport::bytes_needed(ranks));
  std::vector<std::atomic<bool>> ended(ranks);
  std::vector<std::string> errors(ranks);
  std::vector<std::jthread> threads;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      ShmTransport transport(segment->data(), rank, ranks, [&](int64_t r) { return !ended[r]; },
                             {[&] { return timeout; }, [] {}});
      try {
        body(rank, transport, segment->data());
      } catch (const PeerError& error) {
        errors[rank] = error.what();
      }
      ended[rank] = !last_lives || rank < ranks - 1;
    });
  }
  threads.clear();
  return errors;
}

Bytes pattern(int64_t size, int64_t seed) {
  Bytes bytes(size);
  constexpr int64_t kPeriod = 251;
  for (int64_t i = 0; i < std::min(size, kPeriod); ++i) bytes[i] = static_cast<std::byte>(i + seed);
  for (int64_t done = kPeriod; done < size; done *= 2)
    std::memcpy(&bytes[done], bytes.data(), std::min(done, size - done));
  return bytes;
}

Region region(Bytes& bytes) { return {bytes.data(), Blocks::range(0, std::ssize(bytes))}; }

// Here and in `same`, memory is touched in blocks, since a sanitizer charges for each access.
void xor_all(std::byte* to, const std::byte* const* sources, int64_t count, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 512) {
    const size_t length = std::min<int64_t>(512, bytes - at);
    std::array<uint64_t, 64> total{}, term{};
    for (int64_t s = 0; s < count; ++s) {
      std::memcpy(term.data(), sources[s] + at, length);
      for (size_t i = 0; i < total.size(); ++i) total[i] ^= term[i];
    }
    std::memcpy(to + at, total.data(), length);
  }
}

bool same(const Bytes& a, const Bytes& b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size()) == 0);
}

// One random call, the same on all ranks for the same `call`.
void exchange_and_check(int64_t rank, int64_t ranks, Transport& transport, int64_t call) {
  std::mt19937 random(call);
  const bool to_all = random() % 2 == 0;
  const bool reduces = random() % 3 == 0;
  const bool delivers = random() % 8 != 0;
  const uint32_t most = random() % 8 == 0 ? 400000 : 100;
  const auto size = [&](int64_t from, int64_t to) {
    return static_cast<int64_t>(
        std::mt19937(call + (reduces ? 0 : from * 8) + (to_all ? 0 : to))() % most);
  };
  const auto message = [&](int64_t from, int64_t to) {
    return pattern(size(from, to), call + (from * 8) + (to_all ? 0 : to));
  };
  std::vector<Bytes> sent, received;
  std::vector<Region> from, into;
  for (int64_t peer = 0; peer < ranks; ++peer) {
    from.push_back(region(sent.emplace_back(message(rank, peer))));
    into.push_back(region(received.emplace_back(size(peer, rank))));
  }
  const Send send{to_all ? Send::kAll : Send::kEach, std::span(from).first(to_all ? 1 : ranks)};
  if (std::mt19937(call * 8 + rank)() % 16 == 0) std::this_thread::sleep_for(2ms);

  transport.greet(pattern(call + rank, rank), send);
  for (int64_t peer = 0; peer < ranks; ++peer) {
    if (peer == rank) continue;
    EXPECT_TRUE(std::ranges::equal(transport.header_of(peer), pattern(call + peer, peer)));
  }
  if (!delivers) return;  // as after a mismatch
  transport.deliver(send, {into, reduces ? xor_all : nullptr});
  Bytes total(received[0].size());
  for (int64_t peer = 0; peer < ranks; ++peer) {
    const Bytes expected = message(peer, rank);
    EXPECT_TRUE(reduces || same(received[peer], expected)) << "call " << call;
    const std::array<const std::byte*, 2> terms{total.data(), expected.data()};
    if (reduces) xor_all(total.data(), terms.data(), 2, std::ssize(total));
  }
  EXPECT_TRUE(!reduces || same(received[0], total)) << "call " << call;
}

TEST(Shm, RandomCallsDeliverEveryByte) {
  for (const int64_t ranks : {2, 3, 5, 9}) {  // nine never read directly
    const auto errors = on_ranks(ranks, [&](int64_t rank, Transport& transport, std::byte*) {
      for (int64_t call = 0; call < (ranks < 9 ? 150 : 30); ++call)
        exchange_and_check(rank, ranks, transport, call);
    });
    EXPECT_EQ(errors, std::vector<std::string>(ranks));
  }
}

// Half way through, rank 1's piece is a driver's kind of memory, which only its owner can read.
TEST(Shm, APieceThatCannotBeReadDirectlyGoesByTheBoard) {
  constexpr int64_t kBytes = 512 << 10;
  const auto secret = static_cast<int>(syscall(SYS_memfd_secret, 0));
  if (secret < 0 || ftruncate(secret, kBytes) != 0) GTEST_SKIP() << "there is no memfd_secret here";
  auto* memory = static_cast<std::byte*>(
      mmap(nullptr, 2 * kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (mmap(memory + kBytes, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, secret, 0) ==
      MAP_FAILED)
    GTEST_SKIP() << "it cannot be mapped";
  std::memset(memory, 5, 2 * kBytes);
  const auto errors = on_ranks(2, [&](int64_t rank, Transport& transport, std::byte*) {
    Bytes kept(2 * kBytes, std::byte{3});
    Bytes nothing;
    const std::array pieces{rank == 0 ? region(kept) : Region{memory, region(kept).blocks},
                            region(nothing)};
    const Send send{Send::kEach, pieces};
    const auto add = [](std::byte* to, const std::byte* const* from, int64_t, int64_t bytes) {
      for (int64_t i = 0; i < bytes; ++i) to[i] = from[0][i] ^ from[1][i];
    };
    transport.greet({}, send);
    transport.deliver(send, {{&pieces[rank], 1}, add});  // in place
    EXPECT_TRUE(rank == 1 || kept == Bytes(2 * kBytes, std::byte{6}));
    EXPECT_FALSE(dynamic_cast<ShmTransport&>(transport).reads_directly());
  });
  EXPECT_EQ(errors, std::vector<std::string>(2));
}

void expect_others_say(const std::vector<std::string>& errors, const std::string& start) {
  for (size_t rank = 0; rank + 1 < errors.size(); ++rank) {
    EXPECT_TRUE(errors[rank].starts_with(start)) << errors[rank];
  }
}

TEST(Shm, AllNameTheRankThatLeftInTheMiddle) {
  const auto body = [](int64_t rank, Transport& transport, std::byte*) {
    Bytes data(1 << 20);
    const std::vector<Region> regions(3, region(data));
    const Send send{Send::kAll, std::span(regions).first(1)};
    transport.greet({}, send);
    if (rank < 2) transport.deliver(send, {regions});
  };
  expect_others_say(on_ranks(3, body), "rank 2 is gone");
}

TEST(Shm, AllNameTheRankThatIsLateOrGaveUp) {
  for (const bool gives_up : {false, true}) {
    const auto body = [&](int64_t rank, Transport& transport, std::byte*) {
      if (rank < 2) transport.greet({}, {});
      if (rank == 2 && gives_up) transport.abandon();
    };
    expect_others_say(on_ranks(3, body, gives_up ? 60s : 1s, /*last_lives=*/true),
                      gives_up ? "rank 2 was interrupted" : "rank 2 did not arrive");
  }
}

TEST(Shm, APeerCannotMakeARankReadOutsideItsSlot) {
  const auto body = [](int64_t rank, Transport& transport, std::byte* memory) {
    if (rank == 0) return transport.greet({}, {});
    const int64_t slot = (ShmTransport::bytes_needed(2) - Board::bytes_needed(2, 0)) / 4;
    Board board(memory, 1, 2, slot, [](int64_t) { return true; }, {[] { return 60s; }, [] {}});
    for (int round = 0; round < 3; ++round) {  // two to be introduced, and the header's
      std::memset(board.open() + Board::kReserved, round < 2 ? 0 : 0x7F, 12);
      board.post();
      board.await(0);
    }
  };
  expect_others_say(on_ranks(2, body), "rank 1 sent a corrupt header");
}

TEST(RouteChoice, TakesTheFastestRouteAndNoticesAChange) {
  RouteChoice choice;
  for (const Route fastest : {Route::Direct, Route::Streamed, Route::Cached, Route::Direct}) {
    int64_t slow_calls = 0;
    for (int64_t call = 0; call < RouteChoice::kPeriod; ++call) {
      const Route route = choice.route();
      slow_calls += route != fastest ? 1 : 0;
      const float held_up = call % 10 == 9 ? 100 : 0;
      choice.record(route, (route == fastest ? 1.0F : 2.0F) + held_up);
    }
    EXPECT_EQ(slow_calls, 2 * RouteChoice::kTrial);
  }
  for (int call = 0; call < 50; ++call)
    choice.record(choice.route(), choice.route() == Route::Direct ? 1 : 2);
  for (int call = 0; call < 15; ++call)
    choice.record(choice.route(), choice.route() == Route::Cached ? 2.5 : 3);
  EXPECT_EQ(choice.route(), Route::Cached);
}

TEST(Segment, OpensOnlyTheOneThatWasOffered) {
  const auto made = Segment::create("token", 4096);
  made->data()[7] = std::byte{42};
  EXPECT_EQ(Segment::open("token", 4096, getpid(), made->fd())->data()[7], std::byte{42});
  EXPECT_THROW(Segment::open("other", 4096, getpid(), made->fd()), std::system_error);
  EXPECT_THROW(Segment::open("token", 8192, getpid(), made->fd()), std::system_error);
  EXPECT_THROW(Segment::open("token", 4096, getpid(), STDOUT_FILENO), std::system_error);
  EXPECT_NE(ftruncate(made->fd(), 0), 0);
}

TEST(SerialQueue, CallsRunInTheOrderIssued) {
  std::vector<int> order;
  {
    SerialQueue turns;
    for (int call = 0; call < 1000; ++call) {
      if (call % 7 != 3) {
        turns.submit([&order, call] { order.push_back(call); });
        continue;
      }
      turns.acquire([] {});
      order.push_back(call);
      EXPECT_THROW(turns.acquire([] {}), std::runtime_error);
      turns.release();
    }
  }
  EXPECT_EQ(order.size(), 1000);
  EXPECT_TRUE(std::ranges::is_sorted(order));
}

}  // namespace
}  // namespace anyshard::shm
