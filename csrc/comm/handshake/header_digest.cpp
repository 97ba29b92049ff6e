#include "comm/handshake/header_digest.h"

#include <algorithm>
#include <optional>

#include "comm/faults.h"
#include "kernels/checksum.h"
#include "layout/errors.h"

namespace anyshard {
namespace {

enum Part : uint8_t { kSizes = 1, kRecvSizes = 2, kTally = 4 };

uint64_t digest_of(const Header& header) {
  uint64_t digest = checksum(header.caller.data(), header.caller.size());
  digest = checksum(header.note.data(), header.note.size(), digest);
  for (const uint64_t value :
       {header.undoes, header.checksum, header.claims, static_cast<uint64_t>(header.root),
        static_cast<uint64_t>(header.collective), static_cast<uint64_t>(header.op),
        static_cast<uint64_t>(header.grad), static_cast<uint64_t>(header.origin),
        static_cast<uint64_t>(header.has(Header::kRefused))}) {
    digest = mixed(digest, value);
  }
  return digest;
}

// Numbers take seven bits a byte, so a small one is one byte. The sign is the lowest bit.
struct DigestWriter {
  std::vector<std::byte>& bytes;

  void word(uint64_t value) const {
    for (int shift = 0; shift < 64; shift += 8) {
      bytes.push_back(static_cast<std::byte>(value >> shift));
    }
  }
  void number(int64_t value) const {
    uint64_t bits = (static_cast<uint64_t>(value) << 1) ^ static_cast<uint64_t>(value >> 63);
    for (; bits >= 128; bits >>= 7) bytes.push_back(static_cast<std::byte>(bits | 128));
    bytes.push_back(static_cast<std::byte>(bits));
  }
  void list(Ints values) const {
    number(std::ssize(values));
    for (const int64_t value : values) number(value);
  }
};

// Past the end it reads zeros, and is no longer `ok`.
struct DigestReader {
  std::span<const std::byte> bytes;
  bool ok = true;

  uint64_t byte() {
    ok = ok && !bytes.empty();
    if (!ok) return 0;
    const auto value = static_cast<uint64_t>(bytes[0]);
    bytes = bytes.subspan(1);
    return value;
  }
  void word(uint64_t& value) {
    value = 0;
    for (int shift = 0; shift < 64; shift += 8) value |= byte() << shift;
  }
  template <class Number>
  void number(Number& value) {
    uint64_t bits = 0;
    for (uint64_t shift = 0, next = 128; next >= 128 && shift < 64; shift += 7) {
      next = byte();
      bits |= (next & 127) << shift;
    }
    value = static_cast<Number>((bits >> 1) ^ -(bits & 1));
  }
  void list(Sizes& values) {
    uint64_t count = 0;
    number(count);
    ok = ok && count <= bytes.size();
    values.resize(ok ? count : 0);
    for (int64_t& value : values) number(value);
  }
};

// Lists the numbers that follow the hash in a digest, for both the writer and the reader.
template <class Coder, class H>
void code_own_fields(Coder& coder, H& header, int parts) {
  coder.number(header.flags);
  coder.number(header.dtype);
  coder.number(header.device);
  coder.number(header.dim);
  coder.number(header.cat_dim);
  coder.list(header.shape);
  if (header.has(Header::kHasOut)) {
    coder.number(header.out_dtype);
    coder.number(header.out_device);
    coder.list(header.out_shape);
  }
  if ((parts & kSizes) != 0) coder.word(header.sizes_digest);
  if ((parts & kTally) != 0) coder.word(header.tally);
  if (header.collective == Collective::Scatter && header.has(Header::kHasInput)) {
    coder.list(header.sizes);
  }
}

// Whether the ranks' `sizes` agree. If not, an error message has to show them, and needs the full
// headers.
bool sizes_go_together(std::span<const Header> headers) {
  const Collective which = headers[0].collective;
  if (has_own_sizes(which)) return true;
  std::optional<uint64_t> digest;
  for (const Header& header : headers) {
    if (header.sizes.empty() && which == Collective::Scatter) continue;
    const uint64_t own = header.sizes.empty() ? 0 : header.sizes_digest;
    if (digest.value_or(own) != own) return false;
    digest = own;
  }
  return true;
}

}  // namespace

void encode_header_digest(const Header& header, std::vector<std::byte>& bytes) {
  bytes.clear();
  DigestWriter writer{bytes};
  const int parts = (header.sizes.empty() ? 0 : kSizes) |
                    (header.recv_sizes.empty() ? 0 : kRecvSizes) | (header.tally == 0 ? 0 : kTally);
  writer.word(digest_of(header));
  writer.number(parts);
  code_own_fields(writer, header, parts);
}

bool expand_digests(std::span<Header> headers, int64_t rank,
                    const std::function<std::span<const std::byte>(int64_t)>& header_digest_of) {
  const Header& own = headers[rank];
  const uint64_t own_digest = digest_of(own);
  for (int64_t peer = 0; peer < std::ssize(headers); ++peer) {
    if (peer == rank) continue;
    DigestReader reader{header_digest_of(peer)};
    uint64_t digest = 0;
    int parts = 0;
    reader.word(digest);
    reader.number(parts);
    if (reader.ok && digest != own_digest) return false;
    Header& header = headers[peer];
    static_cast<Facts&>(header) = own;
    header.tally = 0;
    header.caller = own.caller;
    header.note = own.note;
    header.out_shape.clear();
    header.sizes.assign((parts & kSizes) != 0 ? 1 : 0, 0);
    header.recv_sizes.assign((parts & kRecvSizes) != 0 ? 1 : 0, 0);
    code_own_fields(reader, header, parts);
    if (!reader.ok || !reader.bytes.empty() || !header.is_valid()) {
      throw corrupt_header(peer);
    }
  }
  return sizes_go_together(headers);
}

}  // namespace anyshard
