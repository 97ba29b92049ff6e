#include "autograd/masked_gather.h"

#include "autograd/node.h"
#include "kernels/masked_gather.h"

namespace anyshard::differentiable {
namespace {

// A linear map of one tensor, given an index.
using LinearMap = std::function<at::Tensor(const at::Tensor& input, const at::Tensor& index)>;

// Applies `forward`. Its backward applies `adjoint`, whose backward applies `again`, and so on.
at::Tensor apply_pair(const char* name, const at::Tensor& input, const at::Tensor& index,
                      const LinearMap& forward, const LinearMap& adjoint, const LinearMap& again) {
  at::Tensor result;
  {
    const at::NoGradGuard below_autograd;
    result = forward(input, index);
  }
  if (wants_grad(input)) {
    const auto backward = [=](const Tensors& grads, const Tensors& saved) {
      return Tensors{apply_pair(name, grads[0], saved[0], adjoint, again, adjoint)};
    };
    record(input, result, {name, backward, {index}});
  }
  return result;
}

}  // namespace

at::Tensor masked_gather(const at::Tensor& shard, int64_t dim, const at::Tensor& index,
                         int64_t start) {
  const LinearMap gather = [=](const at::Tensor& input, const at::Tensor& at) {
    return anyshard::masked_gather(input, dim, at, start);
  };
  const LinearMap add = [=, shape = shard.sizes().vec()](const at::Tensor& g,
                                                         const at::Tensor& at) {
    return masked_scatter_add(g, dim, at, start, shape);
  };
  return apply_pair("anyshard::masked_gather_backward", shard, index, gather, add, gather);
}

at::Tensor masked_embedding(const at::Tensor& index, const at::Tensor& weight, int64_t start,
                            int64_t padding_index) {
  const auto lookup = [=](int64_t skip) -> LinearMap {
    return [=](const at::Tensor& input, const at::Tensor& at) {
      return anyshard::masked_embedding(at, input, start, skip);
    };
  };
  const int64_t rows = weight.dim() > 0 ? weight.size(0) : 0;
  const LinearMap add = [=](const at::Tensor& g, const at::Tensor& at) {
    return masked_embedding_add(at, g, start, padding_index, rows);
  };
  return apply_pair("anyshard::masked_embedding_backward", weight, index, lookup(-1), add,
                    lookup(padding_index));
}

}  // namespace anyshard::differentiable
