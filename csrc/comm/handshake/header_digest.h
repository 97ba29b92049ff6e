// The short form of a header that crosses a network: a hash of all that the ranks must agree on,
// and the few numbers in which they may differ. Its size does not grow with the group, except that
// the source of a scatter lists every rank's length.
#pragma once

#include <functional>

#include "comm/handshake/header.h"

namespace anyshard {

void encode_header_digest(const Header& header, std::vector<std::byte>& bytes);

// Rebuilds the other ranks' headers from their digests and this rank's own header. A digest only
// says whether there are `sizes` or `recv_sizes`, so the header gets a list of one zero for those.
// Returns false, on all ranks, if the hashes differ: the headers must then be exchanged in full.
// Throws PeerError for bytes that are not a digest.
[[nodiscard]] bool expand_digests(
    std::span<Header> headers, int64_t rank,
    const std::function<std::span<const std::byte>(int64_t)>& header_digest_of);

}  // namespace anyshard
