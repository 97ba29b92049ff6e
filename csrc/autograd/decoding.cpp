#include "autograd/decoding.h"

#include "autograd/operator.h"
#include "kernels/decoding.h"

namespace anyshard {

void define_decoding_operators() {
  static const Operator linear(
      "linear_of_few(Tensor x, Tensor[] weights) -> Tensor", [](const Values& v) {
        return Values{linear_of_few(v[0].toTensor(), v[1].toTensorVector())};
      });
  static const Operator attention(
      "attention_of_one(Tensor query, Tensor key, Tensor value, Tensor? mask, float scale) -> Tensor",
      [](const Values& v) {
        return Values{attention_of_one(v[0].toTensor(), v[1].toTensor(), v[2].toTensor(), v[3].toOptional<at::Tensor>(), v[4].toDouble())};
      });
}

}  // namespace anyshard
