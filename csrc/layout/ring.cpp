#include "layout/ring.h"

namespace anyshard {
namespace {

constexpr int64_t kBlocksInAPiece = 4;

// One of `parts` parts of about equal size.
Spans part_of(const Spans& spans, int64_t part, int64_t parts) {
  const int64_t count = count_of(spans);
  Spans result;
  int64_t done = 0;
  for (const Span& span : spans) {
    const int64_t shift = span.begin - done;
    unite(result,
          span.within((count * part / parts) + shift, (count * (part + 1) / parts) + shift));
    done += span.length();
  }
  return result;
}

// The rank that is `steps` places further round the ring. The ring runs through `mesh_dims`, the
// first of them fastest.
int64_t further(int64_t rank, int64_t steps, Ints mesh, Ints mesh_dims) {
  Sizes at = coordinates_of(rank, mesh);
  for (const int64_t m : mesh_dims) {
    steps += at[m];
    at[m] = steps % mesh[m];
    steps /= mesh[m];
  }
  int64_t result = 0;
  for (size_t m = 0; m < mesh.size(); ++m) result = (result * mesh[m]) + at[m];
  return result;
}

}  // namespace

Ring plan_ring(Ints mesh, Ints coordinates, Ints mesh_dims, const Positions& queries,
               const Positions& keys, Visibility visibility, int64_t least_block) {
  Ring ring{.visibility = std::move(visibility)};
  const int64_t ranks = product(mesh);
  std::vector<Spans> held(ranks);
  std::vector<Spans> wanted(ranks);
  int64_t own = 0;
  int64_t block = least_block;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const Sizes at = coordinates_of(rank, mesh);
    held[rank] = held_spans(keys.length, shares_of(keys.cuts, at, keys.dim));
    block = std::max(block, ceil_div(count_of(held[rank]), kBlocksInAPiece));
    const Spans asking = held_spans(queries.length, shares_of(queries.cuts, at, queries.dim));
    for (const Span& span : asking) {
      unite(wanted[rank],
            {ring.visibility.keys_of(span.begin).begin, ring.visibility.keys_of(span.end - 1).end});
    }
    if (!std::ranges::equal(at, coordinates)) continue;
    own = rank;
    ring.queries = asking;
    ring.keys = held[rank];
  }
  int64_t members = 1;
  for (const int64_t m : mesh_dims) members *= mesh[m];
  for (int64_t step = 1; step < members; ++step) {
    Ring::Round whole{further(own, step, mesh, mesh_dims),
                      further(own, members - step, mesh, mesh_dims)};
    int64_t most = 0;
    for (int64_t sender = 0; sender < ranks; ++sender) {
      int64_t count = 0;
      const Spans& asked = wanted[further(sender, step, mesh, mesh_dims)];
      for_each_held(held[sender], asked, [&](Span span, int64_t position) {
        count += span.length();
        if (sender == own) unite(whole.sent, {position, position + span.length()});
        if (sender == whole.from) unite(whole.received, span);
      });
      most = std::max(most, count);
    }
    // Every rank splits its message as many ways, so that equal work in a step is equal in a round.
    const int64_t parts = ceil_div(most, block);
    for (int64_t part = 0; part < parts; ++part) {
      ring.rounds.push_back({whole.to, whole.from, part_of(whole.sent, part, parts),
                             part_of(whole.received, part, parts)});
    }
  }
  return ring;
}

}  // namespace anyshard
