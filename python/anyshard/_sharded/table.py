"""The one table: which rule serves which function. Adding an operation should touch one row.

A name is the `torch` function, the method and the `F` function, where each exists.
"""

import torch

from anyshard._sharded import bypasses, dtensor, gradients, memory, node_hooks, placing, storage
from anyshard._sharded.registry import OPERATORS, RULES, Rule, Way, functions_of
from anyshard._sharded.rows import Row, along, batch, composite, direct, matrices, native, step
from anyshard._sharded.rules import (
    attention,
    autocast,
    bags,
    casts,
    convolutions,
    criteria,
    differences,
    indexing,
    joining,
    layers,
    linalg,
    lookups,
    losses,
    metadata,
    normalizations,
    norms,
    optimizers,
    pointwise,
    positions,
    products,
    ragged,
    random,
    reductions,
    resampling,
    rewrites,
    sampling,
    scans,
    scatters,
    sparse,
    statistics,
    strided,
    subscripts,
    views,
    vocabulary,
    windows,
)
from anyshard._sharded.rules.products import by_roles
from anyshard._sharded.rules.scatters import writing
from anyshard._sharded.step import Function
from anyshard._torch import releases, tensors


def _each(pattern: str, names: str) -> str:
    return " ".join(pattern.format(name) for name in names.split())


def _in_place_too(names: str) -> str:
    return f"{names} {_each('{}_', names)}"


def _own_method(name: str, body: Function) -> Row:
    return direct(f"ShardedTensor.{name}", lambda _, *args: body(*args))


def _methods(names: str, pattern: str = "{}") -> str:
    return _each(f"Tensor.{pattern}", names)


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
    arccos arccosh arcsin arcsinh arctan arctan2 arctanh complex fake_quantize_per_tensor_affine fix
    frexp gcd i0 igamma igammac isreal lcm ldexp logaddexp2 mvlgamma nextafter polar polygamma
"""
_NOT_POINTWISE = "softmax", "log_softmax", "logsumexp"
_POINTWISE_SPECIAL = " ".join(
    f"special.{name}" for name in torch.special.__all__ if name not in _NOT_POINTWISE
)
_SPECIAL = _methods(f"{OPERATORS} abs neg invert eq ne lt le gt ge", "__{}__")
_SPECIAL += " " + _methods(OPERATORS, "__r{}__")
_UPDATES = [f"{name}_" for name in _POINTWISE.split()] + _methods(OPERATORS, "__i{}__").split()
_CASTS = "to type type_as cpu cuda float double half bfloat16 long int short char byte bool cfloat"
_CASTS += " cdouble chalf pin_memory xpu mtia"
_AS_THE_PIECE = f"""
    dtype device layout ndim dim ndimension itemsize element_size requires_grad requires_grad_
    is_leaf retains_grad output_nr is_cpu is_cuda is_meta is_xpu is_mps is_xla
    is_sparse is_sparse_csr is_quantized is_nested is_mkldnn is_floating_point is_complex is_signed
    is_conj is_neg is_inference is_pinned is_shared get_device storage_offset record_stream
    is_distributed is_ipu is_maia is_mtia is_vulkan Tensor.name storage_type
    sparse_dim dense_dim share_memory_
    register_post_accumulate_grad_hook Tensor.__hash__ Tensor.__dir__ result_type detach_ grad_dtype
    {tensors.FACTS} {_methods(f"requires_grad grad_dtype {tensors.HOOK_TABLES}", "{}=")}
"""
_INITIALIZERS = "init.normal_ init.uniform_ init.constant_ init.kaiming_uniform_"
_FILLS = "normal_ uniform_ random_ bernoulli_ exponential_ geometric_ cauchy_ log_normal_"
# Facts are global whatever the layout. What only passes values on may get a buffer not yet filled.
_FACT = {"always": True}
_PASSES = {"reads_first": False}
_POOLS = "avg_pool{0}d max_pool{0}d max_pool{0}d_with_indices"
_ADAPTIVE = "adaptive_avg_pool{0}d adaptive_max_pool{0}d adaptive_max_pool{0}d_with_indices"
_ONE_MATRIX = """
    cholesky cholesky_ex det eig eigh eigvals eigvalsh inv inv_ex ldl_factor ldl_factor_ex lu
    lu_factor lu_factor_ex matrix_exp matrix_power slogdet svd svdvals
"""
_COPIES = """
    alias diagonal expand narrow permute select split split_with_sizes squeeze t transpose unbind
    unfold unsqueeze view view_as_complex view_as_real detach
"""
_BY_ELEMENT = """
    binary_cross_entropy binary_cross_entropy_with_logits hinge_embedding_loss huber_loss kl_div
    margin_ranking_loss poisson_nll_loss smooth_l1_loss soft_margin_loss
"""
_MADE_OF_OTHERS = """
    F.batch_norm F.gaussian_nll_loss F.group_norm F.instance_norm F.multilabel_soft_margin_loss
    F.normalize F.softmin F.triplet_margin_with_distance_loss Tensor.__reversed__ unravel_index
    module_load
"""

TABLE = [
    # Corresponding elements
    step(f"{_POINTWISE} {_SPECIAL} {_POINTWISE_SPECIAL}", pointwise.elementwise),
    step(" ".join(filter(functions_of, _UPDATES)), pointwise.in_place),
    step("copy_", pointwise.copy_, **_PASSES),
    step("fill_", pointwise.fill_, **_PASSES),
    step("zero_", pointwise.zero_, **_PASSES),
    composite("fill", rewrites.fill),
    composite("prelu", layers.prelu),
    batch("bucketize", "... -> ..."),
    batch("isin", "... -> ...", "elements"),
    batch("searchsorted", "... _, ... v, ... _ -> ... v", "sorted_sequence input sorter"),
    # Products
    step("F.linear", by_roles("... i, o i, o -> ... o", "input weight bias", added="bias")),
    step("mm", by_roles("n i, i o -> n o", "input mat2")),
    step("bmm", by_roles("b n i, b i o -> b n o", "input mat2")),
    step("mv", by_roles("n i, i -> n", "input vec")),
    step("dot", by_roles("i, i ->", "input tensor")),
    step("outer ger", by_roles("n, o -> n o", "input vec2")),
    step("addmm baddbmm", products.addmm),
    step("matmul linalg.matmul Tensor.__matmul__ Tensor.__rmatmul__", products.matmul),
    step("einsum", products.einsum),
    step(tensors.GROUPED_MM, products.grouped_mm),
    step("F.scaled_dot_product_attention", attention.attention),
    composite("addmv addr addbmm", linalg.added_product),
    composite("linalg.vecdot", linalg.vecdot),
    composite("vdot", linalg.vdot),
    composite("inner", linalg.inner),
    composite("tensordot", linalg.tensordot),
    composite("bilinear", linalg.bilinear),
    composite("linalg.multi_dot", linalg.multi_dot),
    composite("kron", linalg.kron),
    step("cross linalg.cross", linalg.cross),
    batch("cdist", "... p _, ... r _ -> ... p r", "x1 x2"),
    # Linear algebra
    matrices(_each("linalg.{}", _ONE_MATRIX)),
    matrices(
        "cholesky cholesky_inverse det geqrf inverse logdet lu matrix_exp matrix_power pinverse "
        "qr slogdet svd",
        parameters="input",
    ),
    matrices("linalg.pinv linalg.matrix_rank", "... _ _, ..., ..., ... -> ...", "A tol atol rtol"),
    matrices("linalg.householder_product orgqr", "... _ _, ... _ -> ...", "input tau"),
    batch("ormqr", "... _ _, ... _, ... _ _ -> ...", "input input2 input3"),
    matrices("cholesky_solve", "... _ k, ... _ _ -> ... _ k", "input input2"),
    matrices("triangular_solve", "... _ _, ... _ _ -> ...", "input A"),
    matrices("linalg.solve_triangular", "... _ _, ... _ _ -> ...", "input B"),
    matrices("lu_solve", "... _ k, ... _ _, ... _ -> ... _ k", "input LU_data LU_pivots"),
    matrices("linalg.lu_solve", "... _ _, ... _, ... _ _ -> ...", "LU pivots B"),
    matrices("linalg.ldl_solve", "... _ _, ... _, ... _ k -> ... _ k", "LD pivots B"),
    step("lu_unpack", linalg.lu_unpack),
    step("linalg.solve linalg.solve_ex", linalg.solve),
    step("linalg.qr", linalg.qr),
    batch("linalg.cond", "... _ _ -> ..."),  # it leaves an empty batch out of the graph
    step("linalg.vander", linalg.vander),
    # Transforms
    along(_each("fft.{}", "fft ifft rfft irfft hfft ihfft"), "input n dim=-1"),
    along(_each("fft.{}2", "fft ifft rfft irfft hfft ihfft"), "input s dim=(-2,-1)"),
    step(_each("fft.{}n", "fft ifft rfft irfft hfft ihfft"), layers.fft_over_several),
    composite("fft.fftshift fft.ifftshift", rewrites.fftshift),
    batch("stft", "... _ -> ..."),
    batch("istft", "... _ _ -> ..."),
    # Windows
    step(_each("conv{0}d conv_transpose{0}d", "1 2 3"), convolutions.convolution),
    step(_each(_POOLS, "1 2 3"), windows.pool),
    composite(_each("F.lp_pool{}d", "1 2 3"), rewrites.opened),
    step(_each(_ADAPTIVE, "1 2 3"), resampling.adaptive_pool),
    step("F.interpolate", resampling.interpolate),
    step("F.unfold", windows.patches),
    step("pixel_unshuffle", windows.pixel_unshuffle),
    # Other layers
    *(
        batch(f"F.max_unpool{n}d", f"...{' _' * n}, ...{' _' * n} -> ...", "input indices")
        for n in (1, 2, 3)
    ),
    step(
        _each("F.fractional_max_pool{0}d F.fractional_max_pool{0}d_with_indices", "2 3"),
        layers.fractional_max_pool,
        always=True,
    ),
    batch(tensors.ANTIALIASED, "b c * -> b c"),
    batch(
        "F.grid_sample grid_sampler grid_sampler_2d grid_sampler_3d",
        "b c _ _, b h w _ -> b c h w | b c _ _ _, b d h w _ -> b c d h w",
        "input grid",
    ),
    batch("F.fold", "... _ _ -> ..."),
    composite("pixel_shuffle", layers.pixel_shuffle),
    along("channel_shuffle native_channel_shuffle", "input groups dim=1"),
    along("F.local_response_norm", "input size alpha beta k dim=1"),
    along("F.glu", "input dim=-1"),
    step("lstm gru rnn_tanh rnn_relu", layers.recurrent, always=True),
    step(_each("{}_cell", "lstm gru rnn_tanh rnn_relu"), layers.cell),
    step("F.layer_norm F.rms_norm torch.layer_norm torch.rms_norm", normalizations.layer_norm),
    step("native_layer_norm", normalizations.native_layer_norm),
    step("torch.batch_norm torch.instance_norm native_batch_norm", normalizations.batch_norm),
    composite(tensors.LEGIT_BATCH_NORM, normalizations.legit_batch_norm),
    step("torch.group_norm", normalizations.group_norm),
    composite(_MADE_OF_OTHERS, rewrites.opened),
    # Reductions
    step("sum nansum mean", reductions.sum_or_mean),
    step(f"any all {tensors.ANY_OR_ALL}", reductions.any_or_all),
    step("amax amin argmax argmin", reductions.extreme),
    composite("max min", reductions.max_or_min),
    step("topk", reductions.topk),
    along("prod", "input dim keepdim=False", statistics.prod),
    along("aminmax", "input dim keepdim=False", statistics.aminmax),
    along("cosine_similarity", "x1 x2 dim=1 eps keepdim=False", statistics.cosine_similarity, 2),
    composite("nanmean", statistics.nanmean),
    composite("count_nonzero", statistics.count_nonzero),
    composite("var_mean std_mean", statistics.with_mean),
    composite("sum_to_size", statistics.sum_to_size),
    composite("cov corrcoef", statistics.cov),
    composite("bincount", statistics.bincount),
    composite("histc", statistics.histc),
    step("one_hot", statistics.one_hot),
    composite("trapezoid trapz cumulative_trapezoid", differences.trapezoid),
    composite("Tensor.__contains__", rewrites.contains),
    # Norms
    step("linalg.vector_norm", norms.vector_norm),
    composite("norm", norms.norm),
    composite("linalg.norm", norms.linalg_norm),
    composite("linalg.matrix_norm", linalg.matrix_norm),
    composite("var std", norms.var_or_std),
    composite("norm_except_dim", norms.norm_except_dim),
    composite(tensors.WEIGHT_NORM, norms.weight_norm),
    composite("dist", statistics.dist),
    composite("pairwise_distance", statistics.pairwise_distance),
    composite("renorm", statistics.renorm),
    # Scans, and orders
    along("cumsum cumprod cummax cummin logcumsumexp", "input dim", scans.scan),
    composite("diff", differences.diff),
    composite("gradient", differences.gradient),
    along("sort argsort", "input dim=-1"),
    along("msort", "input dim=0"),
    along("median nanmedian", "input dim keepdim=False"),
    along("mode", "input dim=-1 keepdim=False"),
    along("kthvalue", "input k dim=-1 keepdim=False"),
    along("hash_tensor", "input dim keepdim=False"),
    step("quantile nanquantile", layers.quantile),
    # Softmax and losses
    step("softmax log_softmax special.softmax special.log_softmax", losses.softmax),
    along(tensors.SAFE_SOFTMAX, "input dim"),
    along(tensors.SOFTMAX_BACKWARD, "grad_output output dim", count=2),
    step("logsumexp special.logsumexp", losses.logsumexp),
    composite("F.cross_entropy F.nll_loss", losses.cross_entropy),
    composite(releases.LINEAR_CROSS_ENTROPY, losses.linear_cross_entropy),
    composite("F.mse_loss F.l1_loss", criteria.distance),
    step(_each("F.{}", _BY_ELEMENT), criteria.by_element),
    step(
        "F.cosine_embedding_loss",
        criteria.by_row("... _, ... _, ... -> ...", "x y target", criteria.cosine_embedding),
    ),
    step(
        "F.multi_margin_loss",
        criteria.by_row("b _, b -> b", "input target", criteria.multi_margin),
    ),
    step("F.multilabel_margin_loss", criteria.by_row("b _, b _ -> b", "input target")),
    composite("F.triplet_margin_loss", criteria.triplet_margin),
    step("F.ctc_loss", criteria.ctc),
    # Reading by index
    composite("gather", lookups.gather),
    composite("take_along_dim", lookups.take_along_dim),
    composite("index_select", lookups.index_select),
    composite("take", subscripts.take),
    composite("F.embedding", lookups.embedding),
    composite("F.embedding_bag", bags.embedding_bag),
    step("Tensor.__getitem__", subscripts.get, **_PASSES),
    composite("masked_select", ragged.masked_select),
    composite("nonzero argwhere", ragged.nonzero),
    composite("repeat_interleave", ragged.repeat_interleave),
    # Writing by index
    composite("Tensor.__setitem__", subscripts.assign, **_PASSES),
    composite(_in_place_too("index_put"), writing(subscripts.index_put)),
    composite(
        _in_place_too("index_add index_copy index_fill index_reduce"), writing(scatters.by_slices)
    ),
    composite(_in_place_too("scatter scatter_reduce"), writing(scatters.scatter)),
    composite(_in_place_too("put"), writing(scatters.put)),
    composite(_in_place_too("masked_scatter"), writing(scatters.masked_scatter)),
    composite("scatter_add", lookups.scatter_add),
    composite("scatter_add_", lookups.scatter_add_),
    composite("select_scatter slice_scatter diagonal_scatter", scatters.into_view),
    composite(
        _each("{}_", "addbmm addmm addmv addr baddbmm cumprod cumsum renorm"), rewrites.from_new
    ),
    # By position
    step("flip", positions.flip),
    composite("fliplr flipud", rewrites.flip_of_matrix),
    composite("rot90", rewrites.rot90),
    step("roll", positions.roll),
    step("repeat tile", positions.repeat),
    step("F.pad constant_pad_nd", positions.pad),
    step(_in_place_too("triu tril"), positions.triangle),
    composite("diag_embed", positions.diag_embed),
    step("fill_diagonal_", positions.fill_diagonal_),
    composite("diag", rewrites.diag),
    composite("diagflat", rewrites.diagflat),
    composite("trace", rewrites.trace),
    # Views
    step("Tensor.view", views.view_, **_PASSES),
    step("reshape", views.reshape, **_PASSES),
    step("flatten", views.flatten, **_PASSES),
    step("unflatten", views.unflatten, **_PASSES),
    composite("ravel", views.ravel, **_PASSES),
    step("permute transpose swapaxes swapdims t movedim moveaxis", views.permute, **_PASSES),
    step("Tensor.T Tensor.mT", views.permute, **_PASSES),
    composite("adjoint Tensor.H Tensor.mH", rewrites.adjoint),
    step("unsqueeze", views.unsqueeze, **_PASSES),
    step("squeeze", views.squeeze, **_PASSES),
    step("squeeze_ unsqueeze_ transpose_ t_ swapaxes_ swapdims_", views.in_place, **_PASSES),
    step("Tensor.expand broadcast_to", views.expand, **_PASSES),
    composite("broadcast_tensors", views.broadcast_tensors, **_PASSES),
    native(_methods("view_as reshape_as expand_as"), views.like_other),
    composite(f"atleast_1d atleast_2d atleast_3d {tensors.AT_LEAST}", rewrites.at_least, **_PASSES),
    composite(f"meshgrid {tensors.MESHGRID}", rewrites.meshgrid),
    step("real imag conj view_as_real", strided.of_each_element, **_PASSES),
    step("view_as_complex", strided.view_as_complex, **_PASSES),
    step("Tensor.unfold", windows.unfold, **_PASSES),
    composite("diagonal linalg.diagonal", strided.diagonal, **_PASSES),
    composite("as_strided as_strided_ as_strided_copy as_strided_scatter", strided.as_strided),
    step("narrow", indexing.narrow, **_PASSES),
    composite("ops.aten.slice ops.aten.slice.Tensor", indexing.slice_by_name, **_PASSES),
    composite("select", indexing.select, **_PASSES),
    composite("unbind", indexing.unbind, **_PASSES),
    step("split split_with_sizes chunk tensor_split", indexing.split, **_PASSES),
    composite("hsplit vsplit dsplit", rewrites.split_by_name, **_PASSES),
    composite(_each("unsafe_{}", "split split_with_sizes chunk"), rewrites.unsafe_split),
    composite(_each("{}_copy", _COPIES), rewrites.copy_of_view),
    # Joining
    step("cat concat concatenate", joining.cat),
    composite("stack", joining.stack),
    composite("hstack vstack row_stack dstack column_stack", rewrites.stack_by_name),
    composite("cartesian_prod", rewrites.cartesian_prod),
    composite("block_diag", rewrites.block_diag),
    # Casts, and new tensors
    step("detach Tensor.data", casts.detach, always=True),
    step("positive resolve_conj resolve_neg", casts.same_values, **_PASSES),
    step("clone", casts.clone, **_PASSES),
    step("Tensor.contiguous", casts.contiguous, always=True, **_PASSES),
    step(_methods(_CASTS), casts.cast, **_PASSES),
    step("empty_like zeros_like ones_like full_like", casts.like, **_PASSES),
    step("new_empty new_zeros new_ones new_full", casts.new, **_PASSES),
    composite("new_empty_strided", casts.new_empty_strided, **_PASSES),
    native("new_tensor", casts.new_tensor),
    # Sparse tensors
    step("to_dense", sparse.as_it_lies),
    step("coalesce", sparse.coalesce),
    step("to_sparse", sparse.to_sparse),
    step("sparse_mask", sparse.sparse_mask),
    composite(f"Tensor.indices Tensor.values {tensors.SPARSE_ENTRIES}", sparse.entries),
    composite("is_coalesced", sparse.is_coalesced),
    # Random numbers
    step(_FILLS, random.fill, always=True, **_PASSES),
    step("rand_like randn_like randint_like", random.like, always=True, **_PASSES),
    step(
        f"bernoulli normal poisson binomial rrelu rrelu_ native_dropout {tensors.GAMMA}",
        random.elementwise,
        always=True,
    ),
    batch(tensors.DIRICHLET, "... _ -> ...", random=True),
    step("multinomial", sampling.multinomial, always=True),
    step("svd_lowrank pca_lowrank lobpcg", random.on_replicas, always=True),
    step(
        "F.dropout1d F.dropout2d F.dropout3d F.alpha_dropout F.feature_alpha_dropout "
        "F.gumbel_softmax F.multi_head_attention_forward",
        random.opened,
        always=True,
    ),
    direct("F.dropout", random.dropout),
    native(
        _in_place_too(
            _each("torch.{}", "dropout alpha_dropout feature_dropout feature_alpha_dropout")
        ),
        random.native_dropout,
    ),
    direct(_INITIALIZERS, random.initialize),
    # What a tensor says of itself
    Row(_AS_THE_PIECE, Rule(Way.AS_PIECE)),
    step("Tensor.shape Tensor.size", metadata.size, **_FACT),
    step("Tensor.stride", metadata.stride, **_FACT),
    step("numel nelement", metadata.numel, **_FACT),
    step("Tensor.nbytes", metadata.nbytes, **_FACT),
    step("Tensor.__len__", metadata.length, **_FACT),
    step("Tensor.is_contiguous", metadata.is_contiguous, **_FACT),
    step("dim_order", metadata.dim_order, **_FACT),
    step("is_same_size", metadata.is_same_size, **_FACT),
    native("item tolist is_nonzero", metadata.value),
    direct(_methods("bool int float complex index", "__{}__"), metadata.value),
    direct("Tensor.__format__", metadata.as_text),
    composite("equal", metadata.equal),
    composite("allclose", metadata.allclose),
    # Optimizers
    native(tensors.FOREACH, optimizers.foreach),
    step(tensors.FUSED_OPTIMIZERS, optimizers.fused, always=True),
    step(tensors.UNSCALE, optimizers.unscale),
    # A sharded vocabulary
    composite("vocab.embedding", vocabulary.embedding, always=True),
    composite("vocab.topk", vocabulary.topk, always=True),
    composite("vocab.kl_div", vocabulary.kl_div, always=True),
    composite("vocab.cross_entropy vocab.linear_cross_entropy", vocabulary.loss, always=True),
    composite("vocab.log_probs vocab.linear_log_probs", vocabulary.loss, always=True),
]

# These are not operations on values: they let a tensor meet autograd, memory and files.
_OTHERS = [
    direct(f"Tensor.grad {tensors.GRADIENT}", gradients.get_grad),
    direct(f"Tensor.grad= {tensors.GRADIENT}=", gradients.set_grad),
    direct("Tensor.register_hook", gradients.register_hook),
    direct("Tensor.backward autograd.backward", gradients.backward),
    direct("autograd.grad", gradients.grad),
    direct("Tensor.retain_grad", gradients.retain_grad),
    direct("Tensor.grad_fn", node_hooks.grad_fn),
    direct(f"data_ptr {releases.CONST_DATA_PTR}", memory.address),
    direct("untyped_storage Tensor.storage", memory.storage),
    direct(_methods("numpy __array__"), memory.as_array),
    direct(_methods("__dlpack__ __dlpack_device__"), memory.export),
    direct("Tensor.data=", memory.assign_data),
    direct(bypasses.COLLECTIVES, bypasses.collective),
    _own_method("full_tensor", placing.full_tensor),
    _own_method("set_", memory.set_),
    _own_method("to_local", placing.to_local),
    _own_method("redistribute", placing.redistribute),
    _own_method("to_dtensor", dtensor.to_dtensor),
    _own_method("__deepcopy__", storage.deep_copy),
    _own_method("__copy__", storage.shallow_copy),
    _own_method("__reduce_ex__", storage.pickled),
    _own_method("__create_write_items__", storage.write_items),
    _own_method("__create_chunk_list__", storage.chunks_to_load),
    _own_method("__get_tensor_shard__", storage.chunk_at),
]

for _row in TABLE + _OTHERS:
    for _name in _row.names.split():
        _functions = functions_of(_name)
        assert _functions or "__" in _name, f"torch has no {_name}"  # a few operators lack a form
        RULES.update(dict.fromkeys(_functions, _row.rule))

# Autocast treats these otherwise than what they are made of, on the CPU or on a GPU.
_ALWAYS_CAST = """
    einsum inner tensordot bilinear addmv addr addbmm linalg.vecdot linalg.multi_dot prelu
    linalg.vector_norm view_as_complex
"""
_WIDENED = """
    trace F.pad F.mse_loss F.l1_loss F.cosine_embedding_loss F.multi_margin_loss
    F.triplet_margin_loss cosine_similarity dist renorm torch.group_norm softmax log_softmax logsumexp
    F.interpolate adaptive_avg_pool3d adaptive_max_pool3d adaptive_max_pool3d_with_indices
    layer_norm rms_norm
"""
for _name in f"{_ALWAYS_CAST} {_WIDENED}".split():
    for _function in functions_of(_name):
        _rule = autocast.following(RULES[_function].function, _name in _ALWAYS_CAST.split())
        RULES[_function] = RULES[_function]._replace(function=_rule)
