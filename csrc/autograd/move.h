// Moves a piece from one layout to another by a plan. Its derivative is another such move.
#pragma once

#include "autograd/link.h"
#include "layout/plan.h"

namespace anyshard {

struct PlannedMove {
  std::shared_ptr<const Plan> plan;  // null for the adjoint of a move that needs no gradient
  Neighbours neighbours;
};

// Always gives a new tensor.
at::Tensor planned_move(const at::Tensor& piece, const PlannedMove& forward,
                        const PlannedMove& adjoint);

void define_move_operator();

}  // namespace anyshard
