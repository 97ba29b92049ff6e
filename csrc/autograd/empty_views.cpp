#include "autograd/empty_views.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/variable.h>

namespace anyshard {
namespace {

// Rebuilds an empty view from its base. Torch's own replay of views could do that, but it keeps in
// each view a copy of the whole chain that led to it, and misses a later `transpose_`.
class NothingOf final : public torch::autograd::ViewFunc {
 public:
  explicit NothingOf(const at::Tensor& view)
      : owner_(view.unsafeGetTensorImpl()), is_complex_(view.is_complex()) {}

  at::Tensor operator()(const at::Tensor& base) const override {
    at::Tensor nothing = base.unsqueeze(0).narrow(0, 0, 0);
    if (base.is_complex() && !is_complex_) {
      nothing = at::view_as_real(base.is_conj() ? nothing.conj() : nothing);
    } else if (!base.is_complex() && is_complex_) {
      nothing = at::view_as_complex(nothing.view({0, 2}));
    }
    return nothing.view(shape());
  }

  [[nodiscard]] std::unique_ptr<ViewFunc> clone_and_set(
      std::optional<std::vector<c10::SymInt>> /*symints*/,
      std::optional<std::vector<at::Tensor>> /*tensors*/) const override {
    auto clone = std::make_unique<NothingOf>(*this);
    clone->shape_ = at::DimVector(shape());
    clone->owner_ = nullptr;
    return clone;
  }

 private:
  [[nodiscard]] at::IntArrayRef shape() const {
    return owner_ != nullptr ? owner_->sizes() : at::IntArrayRef(shape_);
  }

  // The view whose current shape is to be rebuilt. A clone of this object may outlive the view, and
  // so keeps a copy of the shape instead.
  const c10::TensorImpl* owner_;
  at::DimVector shape_;
  bool is_complex_;
};

}  // namespace

void keep_history_if_empty(const at::Tensor& view) {
  if (view.numel() != 0 || view.layout() != at::kStrided) return;
  const auto* meta = torch::autograd::impl::get_view_autograd_meta(view);
  if (meta == nullptr || !meta->has_bw_view()) return;
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): torch has no setter
  auto& info = const_cast<torch::autograd::ViewInfo&>(meta->get_backward_view());
  if (info.base_.layout() != at::kStrided) return;
  info.view_fn_ = std::make_unique<NothingOf>(view);
  info.rev_view_fn_ = [](const at::Tensor& /*view*/) -> at::Tensor {
    TORCH_CHECK(false, "an empty piece does not lead back to its base");
  };
}

at::Tensor alias_of(const at::Tensor& x) {
  at::Tensor alias = x.view_as(x);
  keep_history_if_empty(alias);
  return alias;
}

}  // namespace anyshard
