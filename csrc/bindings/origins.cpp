// What python/anyshard/_sharded/core/origins.py needs of comm/handshake/origin.h.
#include "dispatch/origins.h"

#include <cmath>

#include "autograd/aliases.h"
#include "autograd/backward_pass.h"
#include "autograd/collectives.h"
#include "bindings/bindings.h"
#include "comm/handshake/claims.h"
#include "dispatch/labels.h"

namespace anyshard::bindings {
namespace {

using dispatch::as_label;
using dispatch::label_in;
using MeshPtr = std::shared_ptr<MeshGroups>;

Origin with_claim(Origin origin, Claim claim, MeshDims dims) {
  origin.lineage.add({claimed(std::move(claim), dims & origin.mesh->dims)});
  return origin;
}

// How a pickle stores merged claims: their mesh dimensions, whether they are assignments, their
// key, and their fingerprint.
using Stored = std::tuple<MeshDims, bool, uint64_t, uint64_t, double, Fingerprint::Lanes>;

std::vector<Stored> stored_claims(const Origin& origin) {
  std::vector<Stored> stored;
  for (const ClaimsPtr& sum :
       summaries_of(restricted(origin.lineage.claims, origin.shared_dims()))) {
    const Claim& claim = *sum->claim;
    stored.emplace_back(sum->open.load(), claim.may_be_alone, claim.key, claim.values.exact,
                        claim.count, claim.values.lanes);
  }
  return stored;
}

Origin with_stored(Origin origin, const std::vector<Stored>& stored) {
  for (const auto& [dims, may_be_alone, key, exact, count, lanes] : stored) {
    Claim claim{.kind = Claim::kEarlier,
                .may_be_alone = may_be_alone,
                .key = key,
                .values = {exact, std::sqrt(count), lanes},
                .count = count,
                .operation = interned("torch.save")};
    origin = with_claim(std::move(origin), std::move(claim), dims);
  }
  return origin;
}

Lineage& gradient_lineage(dispatch::Label& x) {
  if (!x.gradient) x.gradient = std::make_shared<Lineage>();
  return *x.gradient;
}

void stamp_gradients(const BackwardPass& pass, const Tensors& leaves) {
  const py::gil_scoped_acquire gil;
  for (const at::Tensor& leaf : leaves) {
    PyObject* object = leaf.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
    if (object == nullptr || !dispatch::is_sharded(object)) continue;
    const py::object label = label_in(object);
    const auto mesh = as_label(label).spec.attr("mesh").attr("native").cast<MeshPtr>();
    gradient_lineage(as_label(label)).add(pass.lineage_on(*mesh));
  }
}

void bind_origin(py::module_& module) {
  py::class_<MeshGroups, MeshPtr>(module, "MeshGroups")
      .def(py::init([](const std::vector<GroupPtr>& groups, Sizes lines) {
        MeshGroups mesh{.lines = std::move(lines)};
        for (const GroupPtr& group : groups) {
          if (group->size() > 1) mesh.dims |= MeshDims{1} << mesh.groups.size();
          mesh.groups.push_back(group.get());
        }
        return mesh;
      }))
      .def_readonly("dims", &MeshGroups::dims)
      .def("set_everyone",
           [](MeshGroups& mesh, const GroupPtr& all) { mesh.everyone = all.get(); });

  py::class_<Origin>(module, "Origin")
      .def(py::init(
          [](const MeshPtr& mesh, uint32_t digest, MeshDims spanned, MeshDims data_parallel) {
            return Origin{mesh, digest, {nullptr, spanned, data_parallel}};
          }))
      .def_readonly("digest", &Origin::digest)
      .def_property_readonly("spanned", [](const Origin& x) { return x.lineage.spanned; })
      .def_property_readonly("data_parallel",
                             [](const Origin& x) { return x.lineage.data_parallel; })
      .def_property_readonly("shared_dims", &Origin::shared_dims)
      .def_property_readonly(
          "open_values",
          [](const Origin& x) { return open_values(x.lineage.claims, x.shared_dims()); })
      .def("joined",
           [](Origin origin, const std::vector<Origin>& others) {
             std::vector<ClaimsPtr> parts{origin.lineage.claims};
             for (const Origin& other : others) {
               parts.push_back(other.lineage.claims);
               origin.lineage.add({nullptr, other.lineage.spanned, other.lineage.data_parallel});
             }
             origin.lineage.claims = anyshard::joined(parts);
             return origin;
           })
      .def("restricted",
           [](Origin origin, MeshDims dims) {
             origin.lineage.claims = restricted(origin.lineage.claims, dims);
             return origin;
           })
      .def("with_values",
           [](const Origin& origin, const at::Tensor& x, const std::string& operation,
              MeshDims dims) {
             if (is_traced()) record_comparison(x, *origin.mesh, dims, operation);
             if ((dims & origin.mesh->dims) == 0 || !can_claim(x)) return origin;
             return with_claim(origin, claim_of(x, Claim::kOperand, interned(operation)), dims);
           })
      // Adds a claim about one entry of a checkpoint. A rank may have entries that the others lack.
      .def("with_saved",
           [](const Origin& origin, const at::Tensor& x, const std::string& entry, MeshDims dims) {
             if ((dims & origin.mesh->dims) == 0 || !has_values(x)) return origin;
             Claim claim = claim_of(x, Claim::kParameter, interned(entry));
             claim.may_be_alone = true;
             claim.data = nullptr;  // the entry has its name
             return with_claim(origin, std::move(claim), dims);
           })
      .def("with_digest",
           [](const Origin& origin, const std::string& operation, MeshDims dims) {
             const Fingerprint digest{.exact = origin.digest};
             return with_claim(origin, claim_of(digest, Claim::kDigest, interned(operation)), dims);
           })
      .def("stored_claims", stored_claims)
      .def("with_stored", with_stored)
      .def("compare",
           [](const Origin& origin, const GroupPtr& group, MeshDims dims,
              const std::string& caller) {
             const py::gil_scoped_release without_gil;
             compare_origin(group, origin, dims, caller);
           })
      .def("enter_backward", BackwardPass::enter)
      // Gives the tensor to go on with, which under a tracer is a copy.
      .def("watch_gradient", [](const Origin& origin, const at::Tensor& x, MeshDims dims,
                                const std::string& operation, const GroupPtr& group) {
        watch_gradient(x, origin, dims, interned(operation), can_claim(x) ? group : nullptr);
        return is_traced() ? with_compared_gradient(x, *origin.mesh, dims, operation) : x;
      });
}

}  // namespace

void bind_origins(py::module_& module) {
  bind_origin(module);
  BackwardPass::at_open_end = stamp_gradients;
  module.def("name_tensors_with", [](py::object given) {
    static const py::handle namer = given.release();
    name_of_tensor = [](const void* data, Ints shape) {
      const py::gil_scoped_acquire gil;
      try {
        const Sizes lengths(shape.begin(), shape.end());
        return namer(reinterpret_cast<uintptr_t>(data), lengths).cast<std::string>();
      } catch (const py::error_already_set&) {
        return std::string();  // the other ranks wait for this message
      }
    };
  });
  module.def("await_verdicts", await_verdicts, WithoutGil());
  module.def("is_within_operation", dispatch::OriginScope::is_open);
  module.def("origin_of", [](py::handle x, const MeshPtr& mesh, MeshDims spanned) {
    const py::object label = label_in(x);
    Origin origin{mesh, as_label(label).digest, *as_label(label).memory};
    origin.lineage.spanned |= spanned;
    return origin;
  });
  module.def("set_origin", [](py::handle x, const Origin& origin) {
    const py::object label = label_in(x);
    as_label(label).digest = origin.digest;
    *as_label(label).memory = origin.lineage;
  });
  module.def("share_origin", dispatch::share_origin);
  module.def("origin_of_backward", [](const MeshPtr& mesh) {
    const auto pass = BackwardPass::current();
    return Origin{mesh, 0, pass ? pass->lineage_on(*mesh) : Lineage()};
  });
  // A `grad` becomes a ShardedTensor only when it is read. Until then, the tensor that it belongs
  // to holds its origin.
  module.def("link_gradient", [](py::handle x, py::handle grad, const MeshPtr& mesh) {
    const py::object of_x = label_in(x);
    const py::object of_grad = label_in(grad);
    dispatch::Label& own = as_label(of_x);
    Lineage& lineage = *as_label(of_grad).memory;
    if (own.gradient.get() != &lineage) lineage.add(gradient_lineage(own));
    lineage.add({nullptr, own.memory->spanned, own.memory->data_parallel});
    if (const auto pass = BackwardPass::current()) lineage.add(pass->lineage_on(*mesh));
    own.gradient = as_label(of_grad).memory;
  });
  module.def("unlink_gradient", [](py::handle x) { as_label(label_in(x)).gradient.reset(); });
  // Passes the origin of a backward pass on to the gradient of a tensor with `retain_grad`.
  module.def("follow_gradient", [](py::handle x, const MeshPtr& mesh) {
    const py::object label = label_in(x);
    gradient_lineage(as_label(label));
    THPVariable_Unpack(x.ptr()).register_hook(
        [mesh, lineage = as_label(label).gradient](const at::Tensor& /*grad*/) {
          const py::gil_scoped_acquire gil;
          if (const auto pass = BackwardPass::current()) lineage->add(pass->lineage_on(*mesh));
        });
  });
  module.def(
      "greatest_flag",
      [](const GroupPtr& group, uint64_t flag, std::string caller) {
        return std::ranges::max(compare(group, {.caller = std::move(caller), .tally = flag}));
      },
      WithoutGil());
}

}  // namespace anyshard::bindings
