#include "comm/header.h"

#include <gtest/gtest.h>

#include <random>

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
