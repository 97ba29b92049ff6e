// The backend's reductions. Each runs in the group's turn.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "process_group/listed.h"

namespace anyshard::backend {

// A ReduceOp on tensors of one dtype, as one of anyshard's with a step before it or after.
class Reduction {
 public:
  Reduction(const c10d::ReduceOp& op, at::ScalarType dtype);

  [[nodiscard]] Op op() const { return op_; }
  // What the ranks must agree on beyond `op`.
  [[nodiscard]] const char* settings() const { return divides_ ? "op=avg" : ""; }
  [[nodiscard]] at::Tensor term(const at::Tensor& x) const;
  void finish(const at::Tensor& total, int64_t ranks) const;

 private:
  Op op_ = Op::Sum;
  at::Tensor factor_;
  bool divides_ = false;
};

// In place. Several tensors travel as one.
void all_reduce(Group& group, const char* name, const std::vector<at::Tensor>& tensors,
                const c10d::ReduceOp& op);
void all_reduce_sparse(Group& group, const at::Tensor& tensor, const c10d::ReduceOp& op);

}  // namespace anyshard::backend
