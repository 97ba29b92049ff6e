// All the kernels in one compilation, since torch's headers take most of its time.
#include "kernels/cuda/copy_cuda.cu"
#include "kernels/cuda/indices_cuda.cu"
#include "kernels/cuda/keyed_draws_cuda.cu"
#include "kernels/cuda/loss_rows_cuda.cu"
#include "kernels/cuda/masked_gather_cuda.cu"
#include "kernels/cuda/reduce_cuda.cu"
#include "kernels/cuda/row_totals_cuda.cu"
