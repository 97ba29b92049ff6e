#include "kernels/indices.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_assert_async.h>

#include "kernels/checksum.h"
#include "kernels/copy.h"

namespace anyshard {

uint64_t checksum_of(at::Tensor tensor, uint64_t seed) {
  const at::NoGradGuard no_history;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.stride(d) == 0 && tensor.size(d) > 1) tensor = tensor.narrow(d, 0, 1);
  }
  const at::Tensor values = materialized(tensor).cpu().contiguous();
  return checksum(values.const_data_ptr(), values.nbytes(), seed);
}

void check_range(const at::Tensor& index, int64_t length, std::optional<int64_t> ignored,
                 std::string_view what, std::string_view range, bool may_wait) {
  if (index.is_meta()) return;
  at::Tensor outside = index.lt(0) | index.ge(length);
  if (ignored) outside = outside & index.ne(*ignored);
  const auto bounds = [&] { return c10::str(" is out of bounds for ", range, " of ", length); };
  if (!may_wait) return at::_assert_async(outside.any().logical_not(), c10::str(what, bounds()));
  TORCH_CHECK_INDEX(!outside.any().item<bool>(), what, " ",
                    index.masked_select(outside)[0].item<int64_t>(), bounds());
}

}  // namespace anyshard
