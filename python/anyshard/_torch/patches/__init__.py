"""Everything that anyshard changes in torch or CPython. README.md says why, and what would break it."""

from anyshard._torch.patches.autograd import (
    before_seeding_backward,
    keep_inputs_of_checkpoints,
    watch_functions,
    wrap_node_hooks,
)
from anyshard._torch.patches.checkpoint import (
    before_checkpointing,
    before_gathering_state,
    before_writing_safetensors,
    stage_for_checkpoints,
)
from anyshard._torch.patches.compiler import (
    follow_make_fx,
    keep_collectives_out_of_recomputing,
    lower_in_inductor,
    name_direct_calls,
)
from anyshard._torch.patches.distributed import (
    before_collectives,
    before_ending_group,
    before_fsdp_takes,
    register_backend,
    zero_inputs_of_shape_inference,
)
from anyshard._torch.patches.dynamo import (
    before_compiled_attribute,
    follow_dynamo,
    replace_parameters_in_graphs,
)
from anyshard._torch.patches.frameless import frameless
from anyshard._torch.patches.native_calls import (
    add_shortcuts,
    intercept_conversions,
    intercept_ddp,
    intercept_memory_readers,
    intercept_numbers,
    intercept_process_groups,
    intercept_setters,
)
from anyshard._torch.patches.optimizers import around_lbfgs_update, share_out_muon

__all__ = [
    "add_shortcuts",
    "around_lbfgs_update",
    "before_checkpointing",
    "before_collectives",
    "before_compiled_attribute",
    "before_ending_group",
    "before_fsdp_takes",
    "before_gathering_state",
    "before_seeding_backward",
    "before_writing_safetensors",
    "follow_dynamo",
    "follow_make_fx",
    "frameless",
    "intercept_conversions",
    "intercept_ddp",
    "intercept_memory_readers",
    "intercept_numbers",
    "intercept_process_groups",
    "intercept_setters",
    "keep_collectives_out_of_recomputing",
    "keep_inputs_of_checkpoints",
    "lower_in_inductor",
    "name_direct_calls",
    "register_backend",
    "replace_parameters_in_graphs",
    "share_out_muon",
    "stage_for_checkpoints",
    "watch_functions",
    "wrap_node_hooks",
    "zero_inputs_of_shape_inference",
]
