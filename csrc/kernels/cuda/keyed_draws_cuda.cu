// Dropout's mask, from a key that stays on the device.
#include "kernels/cuda/launch.h"
#include "kernels/device_kernels.h"
#include "kernels/keyed_bernoulli.h"

namespace anyshard::cuda {

void keyed_bernoulli(const at::TensorBase& on, const KeyedBernoulli& draws) {
  for_each_item(on, draws.steps(), draws);
}

}  // namespace anyshard::cuda
