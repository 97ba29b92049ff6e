#include "kernels/cpu/copy_cpu.h"

#include <algorithm>
#include <array>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace anyshard::cpu {
namespace {

// Calls move(offset in the tensor, offset in the chunk, length) for each block of a chunk.
template <class Move>
void for_each_block(const Blocks& blocks, int64_t begin, int64_t bytes, Move move) {
  if (bytes == 0) return;
  if (blocks.contiguous()) {
    move(blocks.first.offset + begin, 0, bytes);
    return;
  }
  const int64_t step = blocks.step();
  int64_t row = begin / step * blocks.interval;
  int64_t skip = begin % step;
  int64_t done = 0;
  const auto part = [&](const Block& block) {
    const int64_t length = std::min(block.length - skip, bytes - done);
    if (length > 0) {
      move(row + block.offset + skip, done, length);
      done += length;
    }
    skip = std::max<int64_t>(skip - block.length, 0);
  };
  const auto whole_rows = [&](auto length) {
    for (; done + length <= bytes; done += length, row += blocks.interval) {
      move(row + blocks.first.offset, done, length);
    }
  };
  while (done < bytes) {  // NOLINT(bugprone-infinite-loop): the lambdas advance `done`
    if (skip == 0 && blocks.more.empty()) {
      // A length known at compile time makes a one-element row a single move, not a call.
      if (step == 4) whole_rows(std::integral_constant<int64_t, 4>{});
      if (step == 8) whole_rows(std::integral_constant<int64_t, 8>{});
      whole_rows(step);
    }
    part(blocks.first);
    for (const Block& block : blocks.more) part(block);
    row += blocks.interval;
  }
}

#ifdef __x86_64__
// Streams the whole cache lines, which are then never fetched. A part of one is stored as usual.
void stream(std::byte* to, const std::byte* from, int64_t bytes) {
  int64_t done = std::min<int64_t>(-reinterpret_cast<uintptr_t>(to) % 64, bytes);
  if (done > 0) std::memcpy(to, from, done);
  for (; done + 64 <= bytes; done += 64) {
    __builtin_prefetch(from + done + 2048, 0, 2);
    for (int i = 0; i < 4; ++i) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + done) + i,
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done) + i));
    }
  }
  if (done < bytes) std::memcpy(to + done, from + done, bytes - done);
}

__attribute__((target("avx2"))) void move_by_vectors(std::byte* to, const std::byte* from,
                                                     int64_t bytes) {
  int64_t done = std::min<int64_t>(-reinterpret_cast<uintptr_t>(to) % 64, bytes);
  if (done > 0) std::memcpy(to, from, done);
  for (; done + 64 <= bytes; done += 64) {
    const auto* source = reinterpret_cast<const __m256i*>(from + done);
    const __m256i low = _mm256_loadu_si256(source);
    const __m256i high = _mm256_loadu_si256(source + 1);
    _mm256_store_si256(reinterpret_cast<__m256i*>(to + done), low);
    _mm256_store_si256(reinterpret_cast<__m256i*>(to + done) + 1, high);
  }
  if (done < bytes) std::memcpy(to + done, from + done, bytes - done);
}

bool has_long_blocks(const Blocks& blocks) {
  const bool whole_lines = (blocks.first.offset | blocks.first.length | blocks.interval) % 64 == 0;
  return blocks.first.length >= 1024 || (whole_lines && blocks.more.empty());
}
#endif

// From 2 KiB on, glibc's memcpy is `rep movsb`, which AMD's processors run slower than a loop.
template <class Length>
void move_bytes(std::byte* to, const std::byte* from, Length bytes) {
#ifdef __x86_64__
  if (bytes >= 2048 && __builtin_cpu_is("amd") && __builtin_cpu_supports("avx2")) {
    move_by_vectors(to, from, bytes);
    return;
  }
#endif
  std::memcpy(to, from, bytes);
}

}  // namespace

void pack(std::byte* to, const std::byte* base, const Blocks& blocks, int64_t begin, int64_t bytes,
          [[maybe_unused]] bool past_the_cache) {
#ifdef __x86_64__
  if (past_the_cache && has_long_blocks(blocks)) {
    for_each_block(blocks, begin, bytes, [=](int64_t there, int64_t here, int64_t length) {
      stream(to + here, base + there, length);
    });
    _mm_sfence();
    return;
  }
#endif
  for_each_block(blocks, begin, bytes, [=](int64_t there, int64_t here, auto length) {
    move_bytes(to + here, base + there, length);
  });
}

void unpack(std::byte* base, const Blocks& blocks, int64_t begin, const std::byte* from,
            int64_t bytes) {
#ifdef __x86_64__
  if (blocks.size() >= kStreamFrom && has_long_blocks(blocks)) {
    for_each_block(blocks, begin, bytes, [=](int64_t there, int64_t here, int64_t length) {
      stream(base + there, from + here, length);
    });
    _mm_sfence();
    return;
  }
#endif
  for_each_block(blocks, begin, bytes, [=](int64_t there, int64_t here, auto length) {
    move_bytes(base + there, from + here, length);
  });
}

void copy(std::byte* to_base, const Blocks& to, const std::byte* from_base, const Blocks& from,
          int64_t begin, int64_t bytes) {
  if (bytes == 0) return;
  if (from.contiguous()) {
    const std::byte* source = from_base + from.first.offset;
    // An in-place collective's own piece is already where it belongs.
    if (to.contiguous() && source == to_base + to.first.offset) return;
    unpack(to_base, to, begin, source + begin, bytes);
  } else if (to.contiguous()) {
    pack(to_base + to.first.offset + begin, from_base, from, begin, bytes);
  } else {
    std::array<std::byte, 8192> bounce;  // NOLINT(*-member-init): written before it is read
    for (int64_t done = 0; done < bytes; done += std::ssize(bounce)) {
      const int64_t length = std::min(std::ssize(bounce), bytes - done);
      pack(bounce.data(), from_base, from, begin + done, length);
      unpack(to_base, to, begin + done, bounce.data(), length);
    }
  }
}

}  // namespace anyshard::cpu
