// Random draws, from a key that stays on the device.
#include "kernels/cuda/launch.h"
#include "kernels/device_kernels.h"
#include "kernels/keyed_draw.h"

namespace anyshard::cuda {

void keyed_draws(const at::TensorBase& on, const KeyedDraw& draw) {
  for_each_item(on, on.numel(), draw);
}

}  // namespace anyshard::cuda
