// Compiled once for each CPU_CAPABILITY.
#include "kernels/cpu/vector_kernels.h"

#include "kernels/cpu/decoding_cpu.h"
#include "kernels/cpu/divergence_cpu.h"
#include "kernels/cpu/gather_line_cpu.h"
#include "kernels/cpu/loss_rows_cpu.h"
#include "kernels/cpu/packed_cpu.h"
#include "kernels/cpu/projection_cpu.h"
#include "kernels/cpu/reduce_cpu.h"
#include "kernels/cpu/top_indices_cpu.h"

namespace anyshard::cpu::CPU_CAPABILITY {

VectorKernels vector_kernels() {
  return {C10_STRINGIZE(CPU_CAPABILITY),
          reduce_kernel,
          row_stats,
          row_gradient,
          divergence_stats,
          divergence_gradients,
          top_indices,
          gather_line<>,
          project,
          multiply_few_rows,
          attend_one_query,
          widen_for_packed,
          multiply_packed,
          unpack_rows};
}

}  // namespace anyshard::cpu::CPU_CAPABILITY
