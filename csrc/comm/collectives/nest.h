// A dict, list or tuple of tensors in one gather. Each rank packs a manifest, which has its nest's
// skeleton and a header for each leaf, and then the leaves' bytes. Every rank gets every manifest,
// and so all reach one verdict on each leaf.
#pragma once

#include "comm/handshake/meeting.h"

namespace anyshard {

struct Nest {
  std::string skeleton;            // the same on ranks whose nests match
  std::vector<std::string> names;  // of the leaves, for errors
  std::vector<at::Tensor> leaves;  // undefined for None
};

// Makes the packed nest the input of `call`.
void pack_nest(const Group& group, Call& call);

// Finishes a gather whose headers have shown that the input is a nest. The result has all ranks'
// packed bytes.
Result receive_nests(Meeting& meeting, const Call& call, const Send& send);

struct GatheredLeaf {
  // Its tensor is undefined if all ranks passed None for this leaf, or if `left_to_backend`.
  Result result;
  // A device's leaves are not packed, and each takes a call of its own.
  bool left_to_backend = false;
};

// Returns the nest's structure and its gathered leaves. Throws MismatchError, on every rank, if the
// ranks' nests do not fit together.
std::pair<std::string, std::vector<GatheredLeaf>> unpack_nests(const Group& group, const Call& call,
                                                               const Result& packed);

}  // namespace anyshard
