// What crosses a network of a header: a digest of all that the ranks must agree on, and the few
// numbers in which they may differ. Its size does not grow with the group, except that the source
// of a scatter lists every rank's length.
#pragma once

#include <functional>

#include "comm/header.h"

namespace anyshard {

void encode_brief(const Header& header, std::vector<std::byte>& bytes);

// Makes the other ranks' headers from their briefs and from that of `rank`. Where a brief only says
// that there are `sizes` or `recv_sizes`, the header gets a list of one zero. The result is false,
// on all ranks, if the digests differ: then the headers have to travel in full. Throws PeerError
// for bytes that are no brief.
[[nodiscard]] bool expand_briefs(
    std::span<Header> headers, int64_t rank,
    const std::function<std::span<const std::byte>(int64_t)>& brief_of);

}  // namespace anyshard
