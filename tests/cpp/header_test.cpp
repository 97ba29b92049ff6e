#include "comm/handshake/header.h"

#include <gtest/gtest.h>

#include <random>

#include "comm/handshake/header_digest.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

Header example() {
  Header header;
  header.collective = Collective::AllToAll;
  header.dim = -1;
  header.shape = {2, 0, 5};
  header.sizes = {4, 1};
  header.note = "settings";
  return header;
}

std::vector<std::byte> encoded(const Header& header) {
  std::vector<std::byte> bytes;
  header.encode(2, bytes);
  return bytes;
}

TEST(Header, SurvivesTheTrip) {
  Header decoded;
  ASSERT_TRUE(decoded.decode(encoded(example())));
  EXPECT_EQ(decoded.collective, Collective::AllToAll);
  EXPECT_EQ(decoded.dim, -1);
  EXPECT_EQ(decoded.shape, (Shape{2, 0, 5}));
  EXPECT_EQ(decoded.sizes, (Sizes{4, 1}));
  EXPECT_EQ(decoded.note, "settings");
}

TEST(Header, NeverOutgrowsItsCapacity) {
  Header header;
  header.shape = header.out_shape = header.sizes = header.recv_sizes = Sizes(1000, 1);
  header.caller = header.note = std::string(5000, 'x');
  EXPECT_EQ(std::ssize(encoded(header)), Header::capacity(2));
}

TEST(Header, RejectsImpossibleValues) {
  Header decoded;
  for (const Shape& shape : {Shape{-1}, Shape{1L << 40, 1L << 40}}) {
    Header header = example();
    header.shape = shape;
    EXPECT_FALSE(decoded.decode(encoded(header)));
  }
  Header header = example();
  header.sizes = {-1};
  EXPECT_FALSE(decoded.decode(encoded(header)));
}

// Expands the digests of `sent` as rank 0 does.
bool expand(const std::vector<Header>& sent, std::vector<Header>& headers, size_t cut = 0) {
  headers.assign(sent.size(), {});
  headers[0] = sent[0];
  std::vector<std::byte> digested;
  return expand_digests(headers, 0, [&](int64_t rank) {
    encode_header_digest(sent[rank], digested);
    return std::span(digested).first(digested.size() - cut);
  });
}

TEST(HeaderDigest, CarriesWhatMayDifferAndDoesNotGrowWithTheGroup) {
  std::vector<Header> sent(1024, example()), headers;
  for (int64_t rank = 0; rank < 1024; ++rank) {
    sent[rank].shape = {rank * 4096, 768};
    sent[rank].sizes = sent[rank].recv_sizes = Sizes(1024, rank);
    sent[rank].sizes_digest = rank;
    sent[rank].flags = rank % 2 == 0 ? Header::kNeedsGrad : Header::kHasInput;
  }
  ASSERT_TRUE(expand(sent, headers));
  for (int64_t rank = 0; rank < 1024; ++rank) {
    EXPECT_EQ(headers[rank].shape, sent[rank].shape);
    EXPECT_EQ(headers[rank].flags, sent[rank].flags);
    EXPECT_EQ(headers[rank].sizes_digest, rank);
    EXPECT_EQ(headers[rank].dim, -1);
  }
  std::vector<std::byte> digested;
  encode_header_digest(sent.back(), digested);
  EXPECT_LE(digested.size(), 32);  // docs/guides/hosts.md counts with this
}

TEST(HeaderDigest, AsksForFullHeadersToExplainAMismatch) {
  std::vector<Header> sent(3, example()), headers;
  sent[2].note = "other settings";
  EXPECT_FALSE(expand(sent, headers));
  sent[2] = sent[0];
  for (Header& header : sent) header.collective = Collective::ReduceScatter;
  EXPECT_TRUE(expand(sent, headers));
  sent[1].sizes_digest = 1;
  EXPECT_FALSE(expand(sent, headers));
}

TEST(HeaderDigest, RejectsEveryTruncation) {
  std::vector<Header> headers;
  std::vector<std::byte> digested;
  encode_header_digest(example(), digested);
  for (size_t cut = 1; cut <= digested.size(); ++cut) {
    EXPECT_THROW(expand({example(), example()}, headers, cut), PeerError);
  }
}

TEST(Header, RejectsEveryTruncation) {
  const auto bytes = encoded(example());
  for (size_t length = 0; length < bytes.size(); ++length) {
    EXPECT_FALSE(Header().decode(std::vector(bytes.data(), bytes.data() + length)));
  }
}

TEST(Header, DamagedBytesAreRejectedOrStillAHeader) {
  std::mt19937 random(0);
  int rejected = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    auto bytes = encoded(example());
    bytes[random() % bytes.size()] = static_cast<std::byte>(random());
    Header header;
    if (header.decode(bytes)) {
      ASSERT_EQ(encoded(header), bytes);
      ASSERT_NO_THROW(collective_name(header.collective));
    } else {
      ++rejected;
    }
  }
  EXPECT_GT(rejected, 1000);
}

}  // namespace
}  // namespace anyshard
