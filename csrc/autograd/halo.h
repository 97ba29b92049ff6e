// The linear maps of windowed operations. Each one's derivative is the same map, transposed.
#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include "autograd/link.h"
#include "kernels/resample.h"
#include "layout/halo.h"

namespace anyshard {

// A piece with its halo.
class Joined {
 public:
  Joined(std::shared_ptr<const Copies> copies, Neighbours neighbours, at::Tensor piece);

  at::Tensor tensor;

  // A tensor that a kernel's derivative needs. If that is the joined tensor, it keeps the piece and
  // the halo instead, and joins them again: the piece is usually being kept anyway.
  class Saved {
   public:
    [[nodiscard]] at::Tensor unpack() const;

   private:
    friend class Joined;
    torch::autograd::SavedVariable kept_;
    std::function<at::Tensor(const at::Tensor&)> restore_;
  };
  [[nodiscard]] Saved save(const at::Tensor& needed) const;

 private:
  std::shared_ptr<const Copies> copies_;
  Sizes ranks_;
  at::Tensor piece_;
  at::Tensor arrived_;
};

at::Tensor resample(const Taps& taps, const at::Tensor& x);

void define_halo_operators();

}  // namespace anyshard
