#include "autograd/aliases.h"
#include "autograd/collective_operators.h"
#include "autograd/divergence.h"
#include "autograd/halo.h"
#include "autograd/head.h"
#include "autograd/masked_gather.h"
#include "autograd/move.h"
#include "autograd/packed.h"
#include "autograd/products.h"
#include "autograd/ring_attention.h"
#include "autograd/standardize.h"
#include "bindings/bindings.h"

PYBIND11_MODULE(_C, module) {
  anyshard::define_collective_operators();
  anyshard::define_lookup_operators();
  anyshard::define_loss_operators();
  anyshard::define_divergence_operators();
  anyshard::define_head_operators();
  anyshard::define_alias_operators();
  anyshard::define_move_operator();
  anyshard::define_halo_operators();
  anyshard::define_standardize_operators();
  anyshard::define_ring_operators();
  anyshard::define_product_operators();
  anyshard::define_packed_operators();

  using namespace anyshard::bindings;
  bind_errors(module);
  bind_interrupts();
  bind_group(module);
  bind_collectives(module);
  bind_pairs(module);
  bind_patches(module);
  bind_devices(module);
  bind_kernels(module);
  bind_vocab(module);
  bind_layout(module);
  bind_windows(module);
  bind_sequence(module);
  bind_origins(module);
  bind_sharded(module);
  bind_compiled(module);
  bind_fully_sharded(module);
}
