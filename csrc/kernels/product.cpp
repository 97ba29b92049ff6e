#include "kernels/product.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "kernels/dispatch.h"

namespace anyshard {

bool prefers_onednn() {
  return is_amd() && std::string_view(vector_kernels().name) == "AVX512" && at::hasMKLDNN() &&
         at::globalContext().userEnabledMkldnn();
}

at::Tensor product(const at::Tensor& x, const at::Tensor& weight) {
  constexpr int64_t kLeastWork = int64_t{1} << 21;  // below this, oneDNN takes too long to start
  const bool suits = x.is_cpu() && x.scalar_type() == at::kFloat && x.dim() == 2 &&
                     weight.options().type_equal(x.options()) && weight.dim() == 2 &&
                     x.size(0) * weight.numel() >= kLeastWork;
  if (!suits || !prefers_onednn()) return x.mm(weight.t()).contiguous();
  static const c10::OperatorHandle linear =
      c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  const at::Tensor dense = weight.t().is_contiguous() ? weight : weight.contiguous();
  std::vector<c10::IValue> stack{x, dense, {}, "none", c10::List<std::optional<at::Scalar>>(), ""};
  linear.callBoxed(stack);
  return stack[0].toTensor();
}

}  // namespace anyshard
