#include "autograd/backward_pass.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "autograd/collectives.h"
#include "autograd/device_pass.h"
#include "comm/handshake/claims.h"

namespace anyshard {
namespace {

// The running backward passes, by their id in autograd's engine. A pass's final callback owns its
// entry, so the entry is also freed after an error.
struct Passes {
  std::mutex mutex;
  std::unordered_map<int, std::weak_ptr<BackwardPass>> running;
};

Passes& passes() {
  static auto* const instance = new Passes;
  return *instance;
}

Tensors accumulated_leaves() {
  // Autograd's list of needed nodes is empty unless backward was given `inputs`.
  const auto& needed = *torch::autograd::get_current_graph_task_exec_info();
  Tensors leaves;
  for (torch::autograd::Node* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
    if (!node->next_edges().empty()) continue;
    const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node);
    if (leaf != nullptr && (needed.empty() || (needed.contains(node) && needed.at(node).needed_))) {
      leaves.push_back(leaf->variable);
    }
  }
  return leaves;
}

}  // namespace

std::shared_ptr<BackwardPass> BackwardPass::current() {
  const int id = torch::autograd::get_current_graph_task_id();
  if (id < 0) return nullptr;
  const std::scoped_lock lock(passes().mutex);
  const auto found = passes().running.find(id);
  return found == passes().running.end() ? nullptr : found->second.lock();
}

void BackwardPass::enter(const Origin& origin) {
  const int id = torch::autograd::get_current_graph_task_id();
  if (id < 0) return;
  std::shared_ptr<BackwardPass> pass;
  {
    const std::scoped_lock lock(passes().mutex);
    std::erase_if(passes().running, [](const auto& each) { return each.second.expired(); });
    pass = passes().running[id].lock();
    if (!pass) {
      passes().running[id] = pass = std::make_shared<BackwardPass>();
      torch::autograd::Engine::get_default_engine().queue_callback([pass] { pass->end(); });
    }
  }
  Lineage lineage = origin.lineage;
  lineage.claims = restricted(lineage.claims, origin.shared_dims());
  const std::scoped_lock lock(pass->mutex_);
  auto found = std::ranges::find(pass->origins_, origin.mesh, &Origin::mesh);
  if (found == pass->origins_.end()) found = pass->origins_.insert(found, {.mesh = origin.mesh});
  found->lineage.add(lineage);
}

std::vector<Origin> BackwardPass::origins() const {
  const std::scoped_lock lock(mutex_);
  return origins_;
}

Lineage BackwardPass::lineage_on(const MeshGroups& mesh) const {
  const std::scoped_lock lock(mutex_);
  const auto is_on_mesh = [&](const Origin& origin) { return origin.mesh.get() == &mesh; };
  const auto found = std::ranges::find_if(origins_, is_on_mesh);
  return found == origins_.end() ? Lineage() : found->lineage;
}

void BackwardPass::end() const {
  const auto is_open = [](const Origin& x) {
    return x.lineage.claims && x.lineage.claims->open != 0;
  };
  if (std::ranges::any_of(origins(), is_open)) at_open_end(*this, accumulated_leaves());
}

void watch_gradient(const at::Tensor& x, const Origin& origin, MeshDims dims,
                    const std::string* operation, const GroupPtr& group) {
  x.register_hook([=](const at::Tensor& grad) {
    guard_device_pass(grad);
    Origin entering = origin;
    const bool claims = dims != 0 && grad.defined() && can_claim(grad);
    if (claims) {
      entering.lineage.add({claimed(claim_of(grad, Claim::kGradient, operation), dims)});
    }
    try {
      if (group) compare_origin(group, entering, dims, "backward");
    } catch (...) {
      rethrow_for_torch();
      throw;
    }
    BackwardPass::enter(entering);
  });
}

}  // namespace anyshard
