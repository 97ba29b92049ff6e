// What python/anyshard/_compile/ needs. A compiled graph runs no executor, so its origins are made
// at its edges, for hundreds of tensors at a time.
#include "autograd/collectives.h"
#include "autograd/loss_rows.h"
#include "bindings/bindings.h"
#include "comm/handshake/claims.h"
#include "dispatch/labels.h"
#include "dispatch/writes.h"
#include "kernels/checksum.h"
#include "kernels/decoding.h"
#include "kernels/output.h"
#include "kernels/packed.h"
#include "kernels/product.h"

namespace anyshard::bindings {
namespace {

// The digests and the claims of these ShardedTensors, as those of one.
Origin origin_of_all(const std::shared_ptr<MeshGroups>& mesh, const py::tuple& values,
                     const Sizes& positions) {
  uint64_t digest = 0;
  std::vector<ClaimsPtr> parts;
  for (const int64_t at : positions) {
    const py::object label = dispatch::label_in(values[at]);
    digest = mixed(digest, dispatch::as_label(label).digest);
    parts.push_back(dispatch::as_label(label).memory->claims);
  }
  return {mesh, static_cast<uint32_t>(digest), {joined(parts)}};
}

// A tensor that a graph takes to be the same on all ranks along `dims`.
struct Compared {
  int64_t position;
  const std::string* operation;
  MeshDims dims;
  std::optional<at::ScalarType> autocast;
};

Origin with_compared(Origin origin, const py::tuple& values, const py::list& compared) {
  std::vector<ClaimsPtr> parts{origin.lineage.claims};
  for (const py::handle item : compared) {
    const auto& each = item.cast<const Compared&>();
    const py::object object = values[each.position];
    const at::Tensor& x = THPVariable_Unpack(object.ptr());
    if (!can_claim(x)) continue;
    const bool is_parameter = py::type::handle_of(object).ptr() == ParameterClass;
    const auto plain = is_parameter ? Claim::kParameter : Claim::kOperand;
    const auto kind = dispatch::is_sharded(object) ? Claim::kReplica : plain;
    Claim claim = claim_of(x, kind, each.operation);
    claim.key = mixed(claim.key, parts.size());
    claim.is_handed_out = kind == Claim::kReplica && dispatch::is_handed_out(x);
    if (each.autocast && kind == Claim::kOperand && x.scalar_type() == at::kFloat) {
      claim.values.tolerance = tolerance_of(*each.autocast);
    }
    parts.push_back(claimed(std::move(claim), each.dims));
  }
  origin.lineage.claims = joined(parts);
  return origin;
}

// Counts a write to each of these ShardedTensors, whose values now also come from `origin`.
void note_writes(const Origin& origin, const py::tuple& values, const Sizes& positions) {
  for (const int64_t at : positions) {
    const py::object x = values[at];
    dispatch::count_write(THPVariable_Unpack(x.ptr()));
    Lineage& own = *dispatch::as_label(dispatch::label_in(x)).memory;
    own.add({restricted(origin.lineage.claims, ~own.data_parallel), origin.lineage.spanned,
             origin.lineage.data_parallel});
  }
}

// A guard of Dynamo's, which runs for each sharded input at each call.
struct LayoutGuard {
  py::object spec;
  MeshDims own_dims;  // along which the spec itself is cut or partial
  MeshDims spanned, data_parallel;
  py::object fits;  // asked of any other spec

  bool operator()(py::handle x) const {
    if (!dispatch::is_sharded(x)) return false;
    const py::object label = dispatch::label_in(x);
    const dispatch::Label& own = dispatch::as_label(label);
    return own.memory->data_parallel == data_parallel &&
           (own.memory->spanned | own_dims) == spanned &&
           (own.spec.is(spec) || fits(x).cast<bool>());
  }
};

// The operators that a step of decoding calls in every layer, with the same arguments. Inductor's
// code calls these instead, since torch's dispatcher would take longer than most of them do.
void bind_direct_calls(py::module_ direct) {
  direct.def("linear_of_few", linear_of_few, WithoutGil());
  direct.def("attention_of_one", attention_of_one, WithoutGil());
  direct.def(
      "packed_linear",
      [](const at::Tensor& x, const at::Tensor& codes, const at::Tensor& scales,
         const std::optional<at::Tensor>& zeros, int64_t code, int64_t group,
         at::ScalarType scale_dtype, bool is_turned) {
        const at::NoGradGuard no_history;
        return packed_linear(x, packed_of(codes, scales, zeros, code, group, scale_dtype), {},
                             is_turned);
      },
      WithoutGil());
  direct.def(
      "checked_index",
      [](const at::Tensor& index, int64_t length, std::optional<int64_t> ignored,
         const std::string& what, const std::string& range, const std::string& group) {
        if (index.is_cpu() && index.scalar_type() == at::kLong && index.numel() == 1) {
          // A position in a cache. Only an error needs the group.
          const int64_t position = *index.const_data_ptr<int64_t>();
          if (position >= 0 && position < length) {
            at::Tensor copy = new_output(index.sizes(), at::kLong, at::kCPU);
            *copy.mutable_data_ptr<int64_t>() = position;
            return copy;
          }
        }
        return checked_index(group_named(group), index, length, ignored, what, range)
            .clone(at::MemoryFormat::Contiguous);
      },
      WithoutGil());
  // For a call that has no backward.
  direct.def("all_reduce", [](const py::args& given) {
    const auto text_at = [&](size_t i) { return given[i].cast<std::string>(); };
    const Link link{group_named(text_at(11)), text_at(12), text_at(13), given[14].cast<Tensors>()};
    Call call = link.call();
    call.collective = Collective::AllReduce;
    call.x = given[0].cast<at::Tensor>();
    call.op = op_named(text_at(7));
    call.grad = given[8].is_none() ? Grad::Unsaid : grad_named(text_at(8));
    call.has_backward = false;
    const py::gil_scoped_release without_gil;
    return collective(link.group, std::move(call)).tensor;
  });
}

}  // namespace

void bind_compiled(py::module_& module) {
  module.def("set_recording", [](int64_t number) { return std::exchange(recording, number); });
  module.def("origin_of_all", origin_of_all);
  py::class_<Compared>(module, "Compared")
      .def(py::init([](int64_t position, const std::string& operation, MeshDims dims,
                       std::optional<at::ScalarType> autocast) {
        return Compared{position, interned(operation), dims, autocast};
      }));
  module.def("with_compared", with_compared);
  module.def("layout_guard", [](py::object spec, const Origin& origin, py::object fits) {
    const auto own_dims = spec.attr("spanned").cast<MeshDims>();
    return py::cpp_function(LayoutGuard{std::move(spec), own_dims, origin.lineage.spanned,
                                        origin.lineage.data_parallel, std::move(fits)});
  });
  module.def("note_writes", note_writes);
  module.def("prefers_onednn", prefers_onednn);
  module.attr("MOST_ROWS") = kMostRows;
  module.def("is_handed_out", dispatch::is_handed_out);
  module.def("use_huge_pages", use_huge_pages, WithoutGil());
  bind_direct_calls(module.def_submodule("direct"));
}

}  // namespace anyshard::bindings
