// Windows that slide along sharded dimensions: who computes each output, and the copies that bring
// a rank the inputs under its windows.
//
// A rank lays those inputs side by side in a *joined* tensor, runs torch's own kernel on it, and
// picks its outputs from the result.
#pragma once

#include <map>

#include "layout/plan.h"

namespace anyshard {

// How the outputs along one dimension read the inputs.
struct Window {
  enum class Kind : uint8_t {
    Padded,      // the joined tensor has the padding, as zeros, and the kernel adds none
    Clipped,     // the kernel pads, so the joined tensor ends where the input does
    Transposed,  // each input spreads over `span` outputs, and the kernel crops none
    Listed,      // output i reads from begins[i] to ends[i], and lies with the input centres[i]
  };
  Kind kind = Kind::Padded;
  int64_t dim = 0;
  int64_t outputs = 0;
  int64_t stride = 1;
  int64_t padding = 0;  // before the first index
  int64_t span = 1;     // from a window's first index to its last, with dilation
  Sizes begins = {};    // none of these three ever falls
  Sizes ends = {};
  Sizes centres = {};
};

// A linear map that fills each rank's tensor from all ranks' tensors, and the rest with zeros.
struct Copies {
  struct Stretch {
    int64_t from, to, length;
  };
  // Every combination of one stretch along each of `dims`, with the other dimensions whole.
  using Boxes = std::vector<std::vector<Stretch>>;

  Sizes dims;
  Sizes from_lengths;
  Sizes to_lengths;
  Boxes own = {};  // empty for none
  // By rank of the mesh.
  std::map<int64_t, Boxes> sends = {};
  std::map<int64_t, Boxes> receives = {};
  bool adds = false;  // whether what arrives may overlap

  [[nodiscard]] Copies adjoint() const;
};

// One rank's part.
struct Halo {
  Cuts cuts;      // of the result
  Sizes crossed;  // the mesh dimensions along which any rank sends; the same on all
  Copies join;
  // Copies this rank's outputs out of the kernel's result. Its `from_lengths` are that result's, so
  // they are empty until the first use.
  Copies pick;
  // For each window, the stretches of global indices that lie in the joined tensor.
  Copies::Boxes sources;
};

Halo plan_halo(Ints shape, Ints mesh, const Cuts& cuts, Ints coordinates,
               const std::vector<Window>& windows);

}  // namespace anyshard
