#pragma once

#include <cstddef>

#include "layout/blocks.h"

namespace at {
class Tensor;
}

namespace anyshard {

// Some bytes of a contiguous tensor. Shared memory needs only `data`. Gloo and GPUs work on the
// tensor, which the caller keeps alive.
struct Region {
  std::byte* data = nullptr;
  Blocks blocks = Blocks::range(0, 0);
  const at::Tensor* tensor = nullptr;

  [[nodiscard]] int64_t size() const { return blocks.size(); }
};

}  // namespace anyshard
