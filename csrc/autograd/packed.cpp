#include "autograd/packed.h"

#include "autograd/operator.h"
#include "kernels/packed.h"

namespace anyshard {
namespace {

constexpr std::string_view kPackedArguments =
    "Tensor codes, Tensor scales, Tensor? zeros, int code, int length, ScalarType scale_dtype";

Packed packed_in(std::span<const c10::IValue> v) {
  return packed_of(v[0].toTensor(), v[1].toTensor(), v[2].toOptional<at::Tensor>(), v[3].toInt(),
                   v[4].toInt(), v[5].toScalarType());
}

const Operator& packed_product(bool has_ends);

// The arguments are the input, the packed weight, `is_turned`, and for a batch the ends.
constexpr size_t kIsTurned = 7, kEnds = 8;

Values run_packed_product(const Values& v) {
  const auto ends = v.size() > kEnds ? std::optional(v[kEnds].toTensor()) : std::nullopt;
  return {packed_linear(v[0].toTensor(), packed_in(std::span(v).subspan(1)), ends,
                        v[kIsTurned].toBool())};
}

Values differentiable_packed_product(const Values& v) {
  const Operator& self = packed_product(v.size() > kEnds);
  Values results = self.below_autograd(v);
  if (!wants_grad(v[0].toTensor())) return results;
  // Autograd keeps the tensors, so that its hooks see them: a fully sharded weight is then freed.
  Values others = v;
  Tensors saved;
  std::vector<size_t> places;
  others[0] = {};
  others[kIsTurned] = !v[kIsTurned].toBool();
  for (size_t i = 1; i < v.size(); ++i) {
    if (!v[i].isTensor()) continue;
    saved.push_back(std::exchange(others[i], {}).toTensor());
    places.push_back(i);
  }
  const auto backward = [&self, others, places](const Tensors& grads, const Tensors& kept) {
    Values arguments = others;
    arguments[0] = grads[0];
    for (size_t i = 0; i < places.size(); ++i) arguments[places[i]] = kept[i];
    return tensors_of(self(arguments));
  };
  record({v[0].toTensor()}, results[0].toTensor(),
         {"anyshard::packed_linear_backward", backward, saved});
  return results;
}

const Operator& packed_product(bool has_ends) {
  const auto schema = [](const char* name, const char* more) {
    return c10::str(name, "(Tensor x, ", kPackedArguments, ", bool is_turned", more, ") -> Tensor");
  };
  static const Operator one(schema("packed_linear", ""), run_packed_product,
                            differentiable_packed_product);
  static const Operator batch(schema("packed_experts", ", Tensor ends"), run_packed_product,
                              differentiable_packed_product, /*waits=*/true);
  return has_ends ? batch : one;
}

}  // namespace

void define_packed_operators() {
  packed_product(false);
  static const Operator unpacking(
      c10::str("unpack(", kPackedArguments, ", ScalarType dtype) -> Tensor"),
      [](const Values& v) { return Values{unpack(packed_in(v), v[6].toScalarType())}; });
}

}  // namespace anyshard
