// Autocast, by torch's own lists of CUDA's operators.
#pragma once

#include <ATen/autocast_mode.h>

#include "kernels.h"

namespace stand_in {

enum class Cast : uint8_t { kLower, kFloat, kFloatResult, kWidest };

template <Cast kCast>
void call_cast(const c10::OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard off(c10::DispatchKey::AutocastPrivateUse1);
  const auto& schema = op.schema().arguments();
  Stack arguments = torch::jit::pop(*stack, schema.size());
  const auto is_eligible = [](const at::Tensor& x) { return at::autocast::is_eligible(x, kType); };
  at::ScalarType dtype =
      kCast == Cast::kFloat ? at::kFloat : at::autocast::get_autocast_dtype(kType);
  for (const at::Tensor& x : tensors_in(arguments)) {
    if (kCast == Cast::kWidest && is_eligible(x) && x.scalar_type() == at::kFloat)
      dtype = at::kFloat;
  }
  if (kCast == Cast::kFloatResult) {
    c10::IValue& given = arguments[*op.schema().argumentIndexWithName("dtype")];
    if (given.isNone() && is_eligible(arguments[0].toTensor())) given = at::kFloat;
  } else {
    arguments = with_tensors(
        arguments, [&](const at::Tensor& x) { return at::autocast::cached_cast(dtype, x, kType); });
  }
  op.callBoxed(arguments);
  std::ranges::move(arguments, std::back_inserter(*stack));
}

template <Cast kCast>
void register_casts(torch::Library& aten, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<call_cast<kCast>>());
  }
}

inline void register_autocast(torch::Library& aten) {
#define NAME(name, ...) #name __VA_OPT__("." #__VA_ARGS__),
  register_casts<Cast::kLower>(aten, {AT_FORALL_LOWER_PRECISION_FP(NAME)});
  register_casts<Cast::kFloat>(aten, {AT_FORALL_FP32(NAME)});
  register_casts<Cast::kFloatResult>(aten, {AT_FORALL_FP32_SET_OPT_DTYPE(NAME)});
  register_casts<Cast::kWidest>(aten, {AT_FORALL_PROMOTE(NAME)});
#undef NAME
}

}  // namespace stand_in
