// The check of indices that does not make the host wait.
#include "kernels/cuda/launch.h"
#include "kernels/device_kernels.h"

namespace anyshard::cuda {
namespace {

struct AssertInRange {
  const int64_t* index;
  int64_t length;
  bool has_ignored;
  int64_t ignored;

  ANYSHARD_DEVICE void operator()(int64_t i) const {
    const bool valid = (index[i] >= 0 && index[i] < length) || (has_ignored && index[i] == ignored);
    ANYSHARD_ASSERT(valid && "anyshard: an index or a target is out of bounds");
  }
};

}  // namespace

void assert_in_range(const at::TensorBase& index, int64_t length, std::optional<int64_t> ignored) {
  for_each_item(index, index.numel(),
                AssertInRange{index.const_data_ptr<int64_t>(), length, ignored.has_value(),
                              ignored.value_or(0)});
}

}  // namespace anyshard::cuda
