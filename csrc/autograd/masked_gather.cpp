#include "autograd/masked_gather.h"

#include "autograd/operator.h"
#include "kernels/keyed_draws.h"
#include "kernels/masked_gather.h"
#include "kernels/top_indices.h"

// The derivative of a lookup is a scatter-add, and that of a scatter-add is the lookup. So the pair
// gives all higher derivatives.
namespace anyshard {
namespace {

const Operator& gather_operator();
const Operator& scatter_add_operator();
const Operator& embedding_operator();
const Operator& embedding_add_operator();

// The autograd kernel of a lookup or a scatter-add, whose backward calls the other of the pair.
// Each takes a tensor and an index first, and `rest` gives the backward's further arguments.
Operator::Kernel with_adjoint(const char* name, const Operator& (*forward)(),
                              const Operator& (*adjoint)(), Values (*rest)(const Values&)) {
  return [=](const Values& arguments) {
    Values results = forward().below_autograd(arguments);
    if (wants_grad(arguments[0].toTensor())) {
      const auto backward = [adjoint, others = rest(arguments)](const Tensors& grads,
                                                                const Tensors& saved) {
        Values back{grads[0], saved[0]};
        back.insert(back.end(), others.begin(), others.end());
        return Tensors{adjoint()(std::move(back))[0].toTensor()};
      };
      record(arguments[0].toTensor(), results[0].toTensor(),
             {name, backward, {arguments[1].toTensor()}});
    }
    return results;
  };
}

const Operator& gather_operator() {
  static const Operator instance(
      "masked_gather(Tensor shard, Tensor index, int dim, SymInt start) -> Tensor",
      [](const Values& v) {
        return Values{masked_gather(v[0].toTensor(), v[2].toInt(), v[1].toTensor(), v[3].toInt())
                          .contiguous()};
      },
      with_adjoint(
          "anyshard::masked_gather_backward", gather_operator, scatter_add_operator,
          [](const Values& v) { return Values{v[2], v[3], v[0].toTensor().sym_sizes().vec()}; }));
  return instance;
}

const Operator& scatter_add_operator() {
  static const Operator instance(
      "masked_scatter_add(Tensor values, Tensor index, int dim, SymInt start, SymInt[] shape)"
      " -> Tensor",
      [](const Values& v) {
        const std::vector<c10::SymInt> shape = v[4].toSymIntVector();
        return Values{masked_scatter_add(v[0].toTensor(), v[2].toInt(), v[1].toTensor(),
                                         v[3].toInt(), C10_AS_INTARRAYREF_SLOW(shape))
                          .contiguous()};
      },
      with_adjoint("anyshard::masked_scatter_add_backward", scatter_add_operator, gather_operator,
                   [](const Values& v) { return Values{v[2], v[3]}; }));
  return instance;
}

const Operator& embedding_operator() {
  static const Operator instance(
      "masked_embedding(Tensor weight, Tensor index, SymInt start, SymInt padding, "
      "bool reads_padding) -> Tensor",
      [](const Values& v) {
        const int64_t skip = v[4].toBool() ? -1 : v[3].toInt();
        return Values{
            masked_embedding(v[1].toTensor(), v[0].toTensor(), v[2].toInt(), skip).contiguous()};
      },
      with_adjoint(
          "anyshard::masked_embedding_backward", embedding_operator, embedding_add_operator,
          [](const Values& v) { return Values{v[2], v[3], v[0].toTensor().sym_size(0)}; }));
  return instance;
}

const Operator& embedding_add_operator() {
  static const Operator instance(
      "masked_embedding_add(Tensor values, Tensor index, SymInt start, SymInt padding, SymInt rows)"
      " -> Tensor",
      [](const Values& v) {
        return Values{masked_embedding_add(v[1].toTensor(), v[0].toTensor(), v[2].toInt(),
                                           v[3].toInt(), v[4].toInt())
                          .contiguous()};
      },
      with_adjoint("anyshard::masked_embedding_add_backward", embedding_add_operator,
                   embedding_operator, [](const Values& v) { return Values{v[2], v[3], false}; }));
  return instance;
}

const Operator& top_operator() {
  static const Operator instance(
      "top_indices(Tensor logits, SymInt k) -> Tensor",
      [](const Values& v) { return Values{top_indices(v[0].toTensor(), v[1].toInt())}; });
  return instance;
}

const Operator& draws_operator() {
  static const Operator instance(
      "keyed_draws(Tensor key, Tensor rows, Tensor columns, ScalarType dtype, float chance) -> "
      "Tensor",
      [](const Values& v) {
        return Values{keyed_draws(v[0].toTensor(), v[1].toTensor(), v[2].toTensor(),
                                  v[3].toScalarType(), v[4].toDouble())};
      });
  return instance;
}

}  // namespace

at::Tensor by_operator::top_indices(const at::Tensor& logits, const c10::SymInt& k) {
  return top_operator()({logits, k})[0].toTensor();
}

at::Tensor by_operator::keyed_draws(const at::Tensor& key, const at::Tensor& rows,
                                    const at::Tensor& columns, at::ScalarType dtype,
                                    double chance) {
  return draws_operator()({key, rows, columns, dtype, chance})[0].toTensor();
}

at::Tensor by_operator::masked_gather(const at::Tensor& shard, int64_t dim, const at::Tensor& index,
                                      const c10::SymInt& start) {
  return gather_operator()({shard, index, dim, start})[0].toTensor();
}

at::Tensor by_operator::masked_embedding(const at::Tensor& index, const at::Tensor& weight,
                                         const c10::SymInt& start,
                                         const c10::SymInt& padding_index) {
  return embedding_operator()({weight, index, start, padding_index, true})[0].toTensor();
}

void define_lookup_operators() {
  for (const auto define : {gather_operator, scatter_add_operator, embedding_operator,
                            embedding_add_operator, top_operator, draws_operator}) {
    define();
  }
}

}  // namespace anyshard
