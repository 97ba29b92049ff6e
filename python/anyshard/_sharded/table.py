"""The one table: which rule serves which function. Adding an operation should touch one row.

A name is the `torch` function, the method and the `F` function, where each exists.
"""

import itertools
from types import ModuleType
from typing import NamedTuple

from anyshard._sharded import bypasses, dtensor, gradients, memory, placing, storage
from anyshard._sharded.registry import OPERATORS, RULES, Rule, Way, functions_of
from anyshard._sharded.rules import (
    attention,
    casts,
    indexing,
    joining,
    lookups,
    losses,
    metadata,
    norms,
    optimizers,
    pointwise,
    products,
    random,
    reductions,
    views,
    vocabulary,
)
from anyshard._sharded.rules.products import by_roles
from anyshard._sharded.step import Function
from anyshard._sharded.step import composite as composite_step
from anyshard._torch import tensors


class Row(NamedTuple):
    names: str
    rule: Rule
    listed: bool  # in docs/operations.md


def step(names: str, rule: Function, *, listed: bool = True, **options: bool) -> Row:
    return Row(names, Rule(Way.STEP, rule, **options), listed)


def composite(names: str, body: Function, **options: bool) -> Row:
    """`body` gets the ShardedTensors, and is made of other operations."""
    return step(names, lambda *args, **kwargs: composite_step(body), **options)


def direct(names: str, body: Function, *, listed: bool = True) -> Row:
    """As `composite`, but for replicated operands too, and its operations count one by one."""
    return Row(names, Rule(Way.DIRECT, body), listed)


def _own_method(name: str, body: Function) -> Row:
    return direct(f"ShardedTensor.{name}", lambda _, *args: body(*args))


def _methods(names: str, pattern: str = "{}") -> str:
    return " ".join(f"Tensor.{pattern.format(name)}" for name in names.split())


_POINTWISE = """
    abs absolute acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil celu clamp
    clamp_max clamp_min clip conj_physical copysign cos cosh deg2rad digamma div divide elu eq erf
    erfc erfinv exp exp2 expm1 float_power floor floor_divide fmax fmin fmod frac ge gelu greater
    greater_equal gt hardshrink hardsigmoid hardswish hardtanh heaviside hypot isclose isfinite
    isinf isnan isneginf isposinf le leaky_relu lerp less less_equal lgamma log log10 log1p log2
    logaddexp logical_and logical_not logical_or logical_xor logit logsigmoid lt masked_fill maximum
    minimum mish mul multiply nan_to_num ne neg negative not_equal pow rad2deg reciprocal relu relu6
    remainder round rsqrt rsub selu sgn sigmoid sign signbit silu sin sinc sinh softplus softshrink
    softsign sqrt square sub subtract tan tanh tanhshrink threshold true_divide trunc where xlogy
"""
_SPECIAL = _methods(f"{OPERATORS} abs neg invert eq ne lt le gt ge", "__{}__")
_SPECIAL += " " + _methods(OPERATORS, "__r{}__")
_UPDATES = [f"{name}_" for name in _POINTWISE.split()] + _methods(OPERATORS, "__i{}__").split()
_CASTS = "to type type_as cpu cuda float double half bfloat16 long int short char byte bool cfloat"
_AS_THE_PIECE = f"""
    dtype device layout ndim dim ndimension itemsize element_size requires_grad requires_grad_
    is_leaf grad_fn retain_grad retains_grad output_nr is_cpu is_cuda is_meta is_xpu is_mps is_xla
    is_sparse is_sparse_csr is_quantized is_nested is_mkldnn is_floating_point is_complex is_signed
    is_conj is_neg is_inference is_pinned is_shared get_device storage_offset record_stream
    register_post_accumulate_grad_hook Tensor.__hash__ Tensor.__dir__ result_type detach_ grad_dtype
    {tensors.FACTS} {_methods(f"requires_grad grad_dtype {tensors.HOOK_TABLES}", "{}=")}
"""
_SAMPLERS = f"""
    multinomial normal poisson binomial F.dropout1d F.dropout2d F.dropout3d alpha_dropout
    feature_alpha_dropout feature_dropout native_dropout rrelu F.gumbel_softmax
    F.multi_head_attention_forward {tensors.SAMPLERS}
"""
_INITIALIZERS = "init.normal_ init.uniform_ init.constant_ init.kaiming_uniform_"
_FILLS = "normal_ uniform_ random_ bernoulli_ exponential_ geometric_ cauchy_ log_normal_"
# Facts are global whatever the layout. What only passes values on may get a buffer not yet filled.
_FACT = {"always": True, "listed": False}
_PASSES = {"reads_first": False}

TABLE: dict[ModuleType, list[Row]] = {
    pointwise: [
        step(f"{_POINTWISE} {_SPECIAL}", pointwise.elementwise),
        step(" ".join(filter(functions_of, _UPDATES)), pointwise.in_place, listed=False),
        step("copy_", pointwise.copy_, **_PASSES),
        step("fill_", pointwise.fill_, **_PASSES),
        step("zero_", pointwise.zero_, **_PASSES),
    ],
    products: [
        step("F.linear", by_roles("... i, o i, o -> ... o", "input weight bias", added="bias")),
        step("mm", by_roles("n i, i o -> n o", "input mat2")),
        step("bmm", by_roles("b n i, b i o -> b n o", "input mat2")),
        step("mv", by_roles("n i, i -> n", "input vec")),
        step("dot", by_roles("i, i ->", "input tensor")),
        step("outer", by_roles("n, o -> n o", "input vec2")),
        step("addmm baddbmm", products.addmm),
        step("matmul linalg.matmul Tensor.__matmul__ Tensor.__rmatmul__", products.matmul),
        step("einsum", products.einsum),
        step("F.layer_norm F.rms_norm torch.layer_norm torch.rms_norm", products.normalize),
        composite("linalg.qr", products.qr),
    ],
    attention: [step("F.scaled_dot_product_attention", attention.attention)],
    reductions: [
        step("sum nansum mean", reductions.sum_or_mean),
        step("any all", reductions.any_or_all),
        step("amax amin argmax argmin", reductions.extreme),
        composite("max min", reductions.max_or_min),
        step("topk", reductions.topk),
    ],
    norms: [
        step("linalg.vector_norm", norms.vector_norm),
        composite("norm", norms.norm),
        composite("linalg.norm", norms.linalg_norm),
        composite("var std", norms.var_or_std),
    ],
    losses: [
        step("softmax log_softmax special.softmax special.log_softmax", losses.softmax),
        step("logsumexp special.logsumexp", losses.logsumexp),
        composite("F.cross_entropy F.nll_loss", losses.cross_entropy),
        composite(tensors.LINEAR_CROSS_ENTROPY, losses.linear_cross_entropy),
        composite("F.mse_loss F.l1_loss", losses.distance),
    ],
    lookups: [
        composite("gather", lookups.gather),
        composite("take_along_dim", lookups.take_along_dim),
        composite("index_select", lookups.index_select),
        composite("F.embedding", lookups.embedding),
        composite("scatter_add", lookups.scatter_add),
        composite("scatter_add_", lookups.scatter_add_),
    ],
    views: [
        step("Tensor.view", views.view_, **_PASSES),
        step("reshape", views.reshape, **_PASSES),
        step("flatten", views.flatten, **_PASSES),
        step("unflatten", views.unflatten, **_PASSES),
        composite("ravel", views.ravel, **_PASSES),
        step("permute transpose swapaxes swapdims t movedim moveaxis", views.permute, **_PASSES),
        step("Tensor.T Tensor.mT", views.permute, **_PASSES),
        step("unsqueeze", views.unsqueeze, **_PASSES),
        step("squeeze", views.squeeze, **_PASSES),
        step("squeeze_ unsqueeze_ transpose_ t_", views.in_place, **_PASSES),
        step("Tensor.expand broadcast_to", views.expand, **_PASSES),
        composite("broadcast_tensors", views.broadcast_tensors, **_PASSES),
        direct(_methods("view_as reshape_as expand_as"), views.like_other),
    ],
    indexing: [
        step("Tensor.__getitem__", indexing.get, **_PASSES),
        composite("Tensor.__setitem__", indexing.assign, **_PASSES),
        step("narrow", indexing.narrow, **_PASSES),
        composite("select", indexing.select, **_PASSES),
        composite("unbind", indexing.unbind, **_PASSES),
        step("split split_with_sizes chunk tensor_split", indexing.split, **_PASSES),
    ],
    joining: [step("cat concat concatenate", joining.cat), composite("stack", joining.stack)],
    casts: [
        step("detach Tensor.data", casts.detach, always=True),
        step("clone", casts.clone, **_PASSES),
        step("Tensor.contiguous", casts.contiguous, always=True, **_PASSES),
        step(_methods(f"{_CASTS} cdouble"), casts.cast, **_PASSES),
        step("empty_like zeros_like ones_like full_like", casts.like, **_PASSES),
        step("new_empty new_zeros new_ones new_full", casts.new, **_PASSES),
        direct("new_tensor", casts.new_tensor),
    ],
    random: [
        step(_FILLS, random.fill, always=True, **_PASSES),
        step("rand_like randn_like randint_like", random.like, always=True, **_PASSES),
        step("bernoulli", random.bernoulli, always=True),
        step(_SAMPLERS, random.on_replicas, always=True, listed=False),
        direct("F.dropout", random.dropout),
        direct("torch.dropout torch.dropout_", random.native_dropout, listed=False),
        direct(_INITIALIZERS, random.initialize),
    ],
    metadata: [
        Row(_AS_THE_PIECE, Rule(Way.AS_PIECE), False),
        step("Tensor.shape Tensor.size", metadata.size, **_FACT),
        step("Tensor.stride", metadata.stride, **_FACT),
        step("numel nelement", metadata.numel, **_FACT),
        step("Tensor.nbytes", metadata.nbytes, **_FACT),
        step("Tensor.__len__", metadata.length, **_FACT),
        step("Tensor.is_contiguous", metadata.is_contiguous, **_FACT),
        step("is_same_size", metadata.is_same_size, **_FACT),
        direct("item tolist is_nonzero", metadata.value),
        direct(_methods("bool int float complex index", "__{}__"), metadata.value),
        direct("Tensor.__format__", metadata.as_text),
        composite("equal", metadata.equal),
        composite("allclose", metadata.allclose),
    ],
    optimizers: [
        direct(tensors.FOREACH, optimizers.foreach, listed=False),
        step(tensors.FUSED_OPTIMIZERS, optimizers.fused, always=True, listed=False),
    ],
    vocabulary: [
        composite("vocab.embedding", vocabulary.embedding, always=True),
        composite("vocab.topk", vocabulary.topk, always=True),
        composite("vocab.cross_entropy vocab.linear_cross_entropy", vocabulary.loss, always=True),
        composite("vocab.log_probs vocab.linear_log_probs", vocabulary.loss, always=True),
    ],
}

# These are not operations on values: they let a tensor meet autograd, memory and files.
_OTHERS = [
    direct(f"Tensor.grad {tensors.GRADIENT}", gradients.get_grad),
    direct(f"Tensor.grad= {tensors.GRADIENT}=", gradients.set_grad),
    direct("Tensor.register_hook", gradients.register_hook),
    direct("Tensor.backward autograd.backward", gradients.backward),
    direct("autograd.grad", gradients.grad),
    direct("data_ptr untyped_storage Tensor.storage", memory.address),
    direct(_methods("numpy __array__ __dlpack__ __dlpack_device__"), memory.export),
    direct("Tensor.data=", memory.assign_data),
    direct(bypasses.COLLECTIVES, bypasses.collective),
    step("ShardedTensor.full_tensor", placing.full_tensor, always=True, **_PASSES),
    _own_method("to_local", placing.to_local),
    _own_method("redistribute", placing.redistribute),
    _own_method("to_dtensor", dtensor.to_dtensor),
    _own_method("__deepcopy__", storage.deep_copy),
    _own_method("__reduce_ex__", storage.pickled),
    _own_method("__create_write_items__", storage.write_items),
    _own_method("__create_chunk_list__", storage.chunk_list),
    _own_method("__get_tensor_shard__", storage.chunk_at),
]

for _row in itertools.chain(*TABLE.values(), _OTHERS):
    for _name in _row.names.split():
        _functions = functions_of(_name)
        assert _functions or "__" in _name, f"torch has no {_name}"  # a few operators lack a form
        RULES.update(dict.fromkeys(_functions, _row.rule))
