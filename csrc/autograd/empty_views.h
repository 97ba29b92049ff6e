#pragma once

#include <ATen/core/Tensor.h>

namespace anyshard {

// After a write to a view or to its base, autograd rebuilds the view's history with as_strided. The
// gradient of that for an empty view has no history, so a rank with an empty piece would miss the
// collectives of a second backward. This gives such a view another way from its base. It leaves any
// other tensor alone.
void keep_history_if_empty(const at::Tensor& view);

// A view of all of x, whose history is kept in that way.
at::Tensor alias_of(const at::Tensor& x);

}  // namespace anyshard
