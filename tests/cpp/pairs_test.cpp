// Threads play the ranks here, so that ThreadSanitizer sees both sides of each channel.
#include "comm/p2p/pairs.h"

#include <gtest/gtest.h>

#include <cstring>
#include <random>

#include "layout/errors.h"

namespace anyshard::pairs {
namespace {

using namespace std::chrono_literals;

struct Message final : Transfer {
  using Transfer::Transfer;

  std::byte* place(int64_t bytes) override {
    if (bytes > most) throw MismatchError("too long");
    text.resize(bytes);
    return reinterpret_cast<std::byte*>(text.data());
  }

  std::string text;
  int64_t most = INT64_MAX;
};

class Job {
 public:
  explicit Job(int64_t ranks, std::chrono::milliseconds timeout = 60s)
      : memory_(ranks * ranks, std::vector<uint64_t>(Duplex::kBytes / 8)), dead(ranks) {
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const auto open = [=, this](int64_t peer, const std::function<void()>&) {
        auto& words = memory_[(std::min(rank, peer) * ranks) + std::max(rank, peer)];
        return Wire{{reinterpret_cast<std::byte*>(words.data()), rank > peer, rank < peer},
                    [=, this] { return !dead[peer]; }};
      };
      const Pairs::Hooks hooks{open, [](const std::string&) {}, {[=] { return timeout; }, [] {}}};
      pairs_.emplace_back(rank, ranks, hooks);
    }
  }

  Pairs& operator[](int64_t rank) { return pairs_[rank]; }

  std::shared_ptr<Message> send(int64_t from, int64_t to, int64_t tag, std::string text,
                                bool awaits_reply = false) {
    const auto message = std::make_shared<Message>(to, tag);
    message->text = std::move(text);
    message->payload = std::as_bytes(std::span(message->text));
    message->awaits_reply = awaits_reply;
    pairs_[from].send(message);
    return message;
  }

  std::shared_ptr<Message> receive(int64_t rank, int64_t from, int64_t tag,
                                   int64_t most = INT64_MAX) {
    const auto message = std::make_shared<Message>(from, tag);
    message->most = most;
    pairs_[rank].receive(message);
    return message;
  }

  std::string error_of(int64_t rank, const std::shared_ptr<Message>& message) {
    try {
      pairs_[rank].wait(*message);
    } catch (const std::exception& error) {
      return error.what();
    }
    return "";
  }

  uint64_t* words(int64_t high) { return memory_[high].data(); }  // between rank 0 and `high`

 private:
  std::vector<std::vector<uint64_t>> memory_;

 public:
  std::vector<std::atomic<bool>> dead;

 private:
  std::deque<Pairs> pairs_;
};

std::string text_for(int64_t round, int64_t from, int64_t to, int64_t tag) {
  std::mt19937 random((((round * 8) + from) * 8 + to) * 8 + tag);
  std::string text(random() % (random() % 16 == 0 ? 3 * Duplex::kRing : 100), 'a');
  for (size_t at = 0; at < text.size(); at += 1 + (random() % 4096))
    text[at] = static_cast<char>(random());
  return text;
}

TEST(Pairs, RandomMessagesArriveWholeWhateverTheOrderOfPostsAndWaits) {
  constexpr int64_t kRanks = 3, kTags = 3;
  Job job(kRanks);
  std::vector<std::jthread> threads;
  for (int64_t rank = 0; rank < kRanks; ++rank) {
    threads.emplace_back([&, rank] {
      std::mt19937 random(rank);
      for (int64_t round = 0; round < 60; ++round) {
        std::vector<int64_t> order(2 * kRanks * kTags);
        std::iota(order.begin(), order.end(), 0);
        std::ranges::shuffle(order, random);
        std::vector<std::pair<std::shared_ptr<Message>, std::string>> posted;
        for (const int64_t each : order) {
          const int64_t peer = each / 2 % kRanks, tag = each / 2 / kRanks;
          if (each % 2 == 0) {
            const std::string text = text_for(round, rank, peer, tag);
            posted.emplace_back(job.send(rank, peer, tag, text, random() % 2 == 0), text);
          } else {
            posted.emplace_back(job.receive(rank, peer, tag), text_for(round, peer, rank, tag));
          }
          if (random() % 128 == 0) std::this_thread::sleep_for(2ms);
        }
        std::ranges::shuffle(posted, random);
        for (const auto& [message, text] : posted) {
          job[rank].wait(*message);
          EXPECT_TRUE(message->text == text);
        }
      }
    });
  }
}

TEST(Pairs, AMessageThatNobodyAsksForHoldsUpItsSender) {
  Job job(2);
  const auto first = job.receive(1, 0, 0);
  job.send(0, 1, 0, "opens both sides");
  job[1].wait(*first);
  const auto sent = job.send(0, 1, 0, std::string(2 * Duplex::kRing, 'x'));
  std::this_thread::sleep_for(60ms);
  EXPECT_FALSE(job[0].poll(*sent));
  const auto received = job.receive(1, kAnyRank, 0);
  job[0].wait(*sent);  // nobody waits on rank 1
  job[1].wait(*received);
  EXPECT_EQ(received->peer, 0);
  EXPECT_TRUE(received->text == sent->text);
}

TEST(Pairs, ReceivesFromAnyRankTakeTheRanksInTurn) {
  Job job(3);
  for (const int64_t peer : {1, 2}) {
    for (int i = 0; i < 5; ++i) job[peer].wait(*job.send(peer, 0, 0, "x"));
    job[0].wait(*job.receive(0, peer, 0));
  }
  for (const int64_t peer : {1, 2, 1, 2}) {
    const auto received = job.receive(0, kAnyRank, 0);
    job[0].wait(*received);
    EXPECT_EQ(received->peer, peer);
  }
}

TEST(Pairs, ARefusalReachesTheSenderAndTheNextMessageArrives) {
  Job job(2);
  const auto sent = job.send(0, 1, 0, std::string(2 * Duplex::kRing, 'x'), true);
  job.send(0, 1, 0, "next");
  EXPECT_EQ(job.error_of(1, job.receive(1, 0, 0, 4)), "too long");
  EXPECT_EQ(job.error_of(0, sent), "too long");
  const auto next = job.receive(1, 0, 0, 4);
  job[1].wait(*next);
  EXPECT_EQ(next->text, "next");
}

TEST(Pairs, WhatARankSentBeforeItLeftIsStillRead) {
  Job job(3);
  job[0].wait(*job.send(0, 1, 0, "last words"));
  job[0].close({});
  EXPECT_EQ(job.error_of(1, job.receive(1, 0, 0)), "");
  const auto from_any = job.receive(1, kAnyRank, 0);
  std::this_thread::sleep_for(60ms);
  job.send(2, 1, 0, "still here");
  EXPECT_EQ(job.error_of(1, from_any), "");
  EXPECT_TRUE(job.error_of(1, job.receive(1, 0, 0)).starts_with("rank 0 is gone"));
  EXPECT_TRUE(job.error_of(2, job.receive(2, 1, 0)).starts_with("rank 1 was interrupted"));
}

TEST(Pairs, ADeadOrLateRankIsNamed) {
  Job job(4, 300ms);
  job.dead[1] = true;
  EXPECT_TRUE(job.error_of(0, job.receive(0, kAnyRank, 0)).starts_with("rank 1 is gone"));
  EXPECT_TRUE(job.error_of(2, job.send(2, 3, 0, "", true)).starts_with("rank 3 did not arrive"));
  EXPECT_THROW(job.receive(2, 0, 0), PeerError);
}

TEST(Pairs, APeerCannotMakeARankReadOutsideItsRing) {
  Job job(2);
  std::memset(job.words(1) + (Duplex::kControl / 8), 0xFF, 2 * Duplex::kRing);
  job.words(1)[0] = UINT64_MAX / 2;  // the bytes that rank 0 says it has written
  EXPECT_EQ(job.error_of(1, job.receive(1, 0, 0)), "rank 0 sent a corrupt message");
}

}  // namespace
}  // namespace anyshard::pairs
