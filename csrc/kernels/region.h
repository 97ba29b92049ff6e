#pragma once

#include <cstddef>

#include "layout/blocks.h"

namespace at {
class Tensor;
}

namespace anyshard {

// A piece of a contiguous tensor. Shared memory needs only `data`; c10d and other devices work on
// the tensor, which the caller keeps alive.
struct Region {
  std::byte* data = nullptr;
  Blocks blocks = Blocks::range(0, 0);
  const at::Tensor* tensor = nullptr;

  [[nodiscard]] int64_t size() const { return blocks.size(); }
};

}  // namespace anyshard
