#include <gtest/gtest.h>

#include <random>

#include "kernels/cpu/copy_cpu.h"

namespace anyshard::cpu {
namespace {

using Bytes = std::vector<std::byte>;

std::vector<int64_t> addresses(const Blocks& blocks) {
  std::vector<Block> all{blocks.first};
  all.insert(all.end(), blocks.more.begin(), blocks.more.end());
  std::vector<int64_t> result;
  for (int64_t row = 0; row < blocks.count; ++row) {
    for (const Block& block : all) {
      for (int64_t i = 0; i < block.length; ++i) {
        result.push_back((row * blocks.interval) + block.offset + i);
      }
    }
  }
  return result;
}

TEST(Copy, AnyChunkOfAnyBlocksMovesExactlyItsBytes) {
  std::mt19937 random(0);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  for (int trial = 0; trial < 2000; ++trial) {
    Blocks blocks{{below(3), 1 + below(9)}, 1 + below(trial % 100 == 0 ? 4000 : 5), 0, {}};
    int64_t end = blocks.first.offset + blocks.first.length;
    for (int64_t more = below(3); more > 0; --more) {
      blocks.more.push_back({end + below(3), 1 + below(5)});
      end = blocks.more.back().offset + blocks.more.back().length;
    }
    blocks.interval = end + below(2);
    Bytes tensor(blocks.count * blocks.interval);
    for (std::byte& value : tensor) value = static_cast<std::byte>(1 + below(255));
    const auto where = addresses(blocks);
    const int64_t begin = below(blocks.size());
    const int64_t bytes = below(blocks.size() - begin + 1);

    Bytes expected_chunk(bytes);
    Bytes expected_tensor(tensor.size());
    for (int64_t i = 0; i < bytes; ++i) {
      expected_chunk[i] = expected_tensor[where[begin + i]] = tensor[where[begin + i]];
    }
    Bytes chunk(bytes);
    Bytes unpacked(tensor.size());
    Bytes copied(tensor.size());
    pack(chunk.data(), tensor.data(), blocks, begin, bytes);
    unpack(unpacked.data(), blocks, begin, chunk.data(), bytes);
    copy(copied.data(), blocks, tensor.data(), blocks, begin, bytes);
    ASSERT_EQ(chunk, expected_chunk);
    ASSERT_EQ(unpacked, expected_tensor);
    ASSERT_EQ(copied, expected_tensor);
  }
}

}  // namespace
}  // namespace anyshard::cpu
