// The messages of PeerError, shared by collectives and by sends and receives.
#pragma once

#include <chrono>
#include <optional>

#include "layout/errors.h"

namespace anyshard {

inline PeerError rank_is_gone(int64_t rank) {
  return PeerError(text("rank ", rank, " is gone: it was killed, exited, or destroyed the group"));
}

inline PeerError rank_has_failed(int64_t rank) {
  return PeerError(text("rank ", rank, " was interrupted or failed in the middle of a call"));
}

inline PeerError corrupt_header(std::optional<int64_t> rank = std::nullopt) {
  return PeerError(text(rank ? text("rank ", *rank) : "a rank", " sent a corrupt header"));
}

// `who` is "rank 2" or its like.
inline PeerError missed_the_timeout(const std::string& who, std::chrono::milliseconds timeout) {
  return PeerError(text(who, " did not arrive within the group's timeout of ",
                        std::chrono::duration<double>(timeout).count(), " s"));
}

// Gloo's and NCCL's errors do not say which of the two it was, nor which rank.
inline PeerError backend_gave_up(const std::exception& error) {
  return PeerError(
      text("a rank is gone, or missed the group's timeout. The backend says: ", error.what()));
}

}  // namespace anyshard
