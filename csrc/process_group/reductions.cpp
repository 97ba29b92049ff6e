#include "process_group/reductions.h"

#include <ATen/MemoryOverlap.h>

#include "comm/collectives/collectives.h"
#include "kernels/checksum.h"
#include "kernels/output.h"
#include "layout/errors.h"
#include "layout/wording.h"

namespace anyshard::backend {
namespace {

// Runs an all-reduce. If `prepare` throws, the other ranks get an error too.
template <class Prepare>
Result run_prepared(Group& group, Collective collective, const char* name, Prepare prepare) {
  Call call{.collective = collective, .caller = name, .on_host = true};
  try {
    prepare(call);
  } catch (...) {
    call.problem = std::current_exception();
  }
  group.check_usable();
  Meeting meeting(group, call, Pace::InStep);
  return meet(meeting, call);
}

}  // namespace

Reduction::Reduction(const c10d::ReduceOp& op, at::ScalarType dtype) {
  // In the order of ReduceOp::RedOpType.
  constexpr std::array ops{Op::Sum, Op::Avg, Op::Product, Op::Min, Op::Max,
                           Op::And, Op::Or,  Op::Xor,     Op::Sum};
  TORCH_CHECK_VALUE(op.op_ < ops.size(), "this is no reduce operation");
  op_ = ops[op.op_];
  if (op_ == Op::Avg && at::isIntegralType(dtype, /*includeBool=*/false)) {
    op_ = Op::Sum;
    divides_ = true;
  }
  if (op.op_ != c10d::ReduceOp::PREMUL_SUM) return;
  const auto* given = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  TORCH_CHECK_VALUE(given != nullptr, "PREMUL_SUM needs a factor");
  TORCH_CHECK_TYPE(!at::isIntegralType(dtype, /*includeBool=*/true),
                   "PREMUL_SUM is not defined for integers");
  factor_ = given->tensor_factor.defined() ? given->tensor_factor.reshape({})
                                           : at::scalar_tensor(given->double_factor, at::kDouble);
}

at::Tensor Reduction::term(const at::Tensor& x) const {
  check_tensor(x);
  return factor_.defined() ? x.mul(factor_).to(x.scalar_type()) : x;
}

// As on NCCL, an average of integers is rounded towards zero.
void Reduction::finish(const at::Tensor& total, int64_t ranks) const {
  if (divides_) total.div_(ranks, "trunc");
}

void all_reduce(Group& group, const char* name, const std::vector<at::Tensor>& tensors,
                const c10d::ReduceOp& op) {
  std::optional<Reduction> reduction;
  const Result result = run_prepared(group, Collective::AllReduce, name, [&](Call& call) {
    TORCH_CHECK_VALUE(!tensors.empty(), name, " needs at least one tensor");
    reduction.emplace(op, tensors[0].scalar_type());
    call.op = reduction->op();
    call.settings = reduction->settings();
    if (tensors.size() == 1) {
      call.x = squeezed(reduction->term(tensors[0]));
      call.out = squeezed(tensors[0]);
      return;
    }
    std::vector<at::Tensor> terms;
    Sizes sizes;
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK_VALUE(tensor.dtype() == tensors[0].dtype(), name, " needs tensors of one dtype");
      at::assert_no_internal_overlap(tensor);
      terms.push_back(reduction->term(tensor).flatten());
      sizes.push_back(tensor.numel());
    }
    call.settings += text(" elements ", tuple_text(sizes), " with digest ", std::hex,
                          checksum(sizes.data(), sizeof(int64_t) * sizes.size()));
    call.x = call.out = at::cat(terms);
  });
  reduction->finish(result.tensor, group.size());
  int64_t at = 0;
  for (const at::Tensor& tensor : tensors) {
    if (tensors.size() == 1 && is_plain(tensor)) break;
    tensor.copy_(result.tensor.flatten().narrow(0, at, tensor.numel()).view(tensor.sizes()));
    at += tensor.numel();
  }
}

// Every rank gets all entries, and adds those of one index in the same order.
void all_reduce_sparse(Group& group, const at::Tensor& tensor, const c10d::ReduceOp& op) {
  constexpr const char* kName = "dist.all_reduce of a sparse tensor";
  const c10::InferenceMode as_made(tensor.is_inference());  // it keeps the tensors made here
  const at::NoGradGuard below_autograd;
  at::Tensor own;
  const Result indices = run_prepared(group, Collective::AllGather, kName, [&](Call& call) {
    TORCH_CHECK_VALUE(op.op_ == c10d::ReduceOp::SUM, "a sparse tensor is reduced only by SUM");
    own = tensor.coalesce();
    call.x = own._indices();
    call.dim = 1;
    call.settings = text("shape ", tuple_text(own.sizes().vec()), " with ", own.sparse_dim(),
                         " sparse dimensions");
  });
  const Result values = run_prepared(group, Collective::AllGather, kName, [&](Call& call) {
    call.x = own._values();
    call.settings = c10::getDtypeNames(own.scalar_type()).first;
  });
  tensor.copy_(
      at::_sparse_coo_tensor_unsafe(indices.tensor, values.tensor, own.sizes(), own.options())
          .coalesce());
}

}  // namespace anyshard::backend
