// How a PeerError words what happened to a rank, alike for collectives and pairs.
#pragma once

#include <chrono>

#include "layout/errors.h"

namespace anyshard {

inline PeerError rank_is_gone(int64_t rank) {
  return PeerError(text("rank ", rank, " is gone: it was killed, exited, or destroyed the group"));
}

inline PeerError rank_has_failed(int64_t rank) {
  return PeerError(text("rank ", rank, " was interrupted or failed in the middle of a call"));
}

// `who` is "rank 2" or its like.
inline PeerError missed_the_timeout(const std::string& who, std::chrono::milliseconds timeout) {
  return PeerError(text(who, " did not arrive within the group's timeout of ",
                        std::chrono::duration<double>(timeout).count(), " s"));
}

}  // namespace anyshard
