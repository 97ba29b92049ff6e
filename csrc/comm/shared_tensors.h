// CPU tensors in memory that the ranks of one host share. With these a rank reads a fully sharded
// weight, and adds to its gradient, without waiting for the ranks that own the pieces.
#pragma once

#include <ATen/core/Tensor.h>

#include "comm/group.h"
#include "comm/transport/shm/segment.h"

namespace anyshard {

// A vector of `count` elements from byte `offset` on, with a storage of its own that keeps the
// segment mapped.
at::Tensor tensor_in(const std::shared_ptr<shm::Segment>& segment, int64_t offset, int64_t count,
                     at::ScalarType dtype);

// Gives the storage of `x` the memory of `place`, which has as many bytes, so that all views of `x`
// follow. Does nothing, and gives false, if `x` is not all of its storage or NumPy has its address.
bool move_storage(const at::Tensor& x, const at::Tensor& place);

// A sum in shared memory, cut into parts that ranks add to at the same time.
class SharedSum {
 public:
  // `words` has an int64 for each part, which is 0 at first.
  SharedSum(std::shared_ptr<Group> group, at::Tensor words, std::vector<at::Tensor> parts);

  // Adds `scale` times each term to its part. The first term of a new `step` replaces what the part
  // held, so it never needs zeroing. Steps count up from 1. With `rows`, each term has only those
  // rows of its part.
  void add(int64_t step, const std::vector<at::Tensor>& terms, double scale,
           const std::vector<at::Tensor>& rows) const;

 private:
  std::shared_ptr<Group> group_;
  at::Tensor words_;  // twice the step of the last term, plus 1 while a rank is adding
  std::vector<at::Tensor> parts_;
};

}  // namespace anyshard
