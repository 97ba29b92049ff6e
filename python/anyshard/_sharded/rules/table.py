"""The one table: which rule serves which function. Adding an operation should touch one row.

A function with no row takes torch's own decomposition, and if there is none, it gathers.
engine/rows.py has the kinds of row.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyshard._sharded.core.registry import Rule, Use, Way, functions_of
from anyshard._sharded.rules.engine import batched, decomposition, gathering, writes
from anyshard._sharded.rules.engine.decomposition import decomposed
from anyshard._sharded.rules.engine.pointwise import elementwise
from anyshard._sharded.rules.engine.rows import (
    Row,
    along,
    batch,
    composite,
    direct,
    each,
    matrices,
    native,
    step,
    view,
)
from anyshard._sharded.rules.index import embedding_bag, gather, getitem, masks, scatter, slicing
from anyshard._sharded.rules.math import (
    histograms,
    linalg,
    matmul,
    norms,
    packed,
    reductions,
    scans,
    topk,
)
from anyshard._sharded.rules.nn import (
    attention,
    conv,
    cross_entropy,
    interpolate,
    losses,
    normalization,
    pool,
    rnn,
    softmax,
    vocab,
)
from anyshard._sharded.rules.shape import cat, pad, rearranging, strided, views
from anyshard._sharded.rules.tensor import (
    casts,
    distributions,
    metadata,
    multinomial,
    optimizers,
    random,
    sparse,
)
from anyshard._torch import tensors
from anyshard._torch.dispatching import Function


def _pointwise(names: list[str], operators: Sequence[str] = (), **options: Any) -> Row:
    """With their in-place forms, where torch has them. `operators` are Python's, as in `__add__`."""
    in_place = [name for name in each("{}_", names) if functions_of(name)]
    special = each("Tensor.__{}__", operators)
    return step(names + in_place + special, partial(elementwise, **options))


def _writing(name: str, body: Function, first: Use = Use.READ) -> list[Row]:
    """A function that writes by index to a copy, and its in-place form, which uses `first` so."""
    rule = partial(scatter.writing, body=body, method=f"{name}_")
    return [composite(f"aten.{name}", rule), composite(f"aten.{name}_", rule, first=first)]


def _pools(n: int, reduce: str) -> list[Row]:
    names = [f"{reduce}_pool{n}d", *[f"max_pool{n}d_with_indices"] * (reduce == "max")]
    options: dict[str, Any] = {"spatial": n, "reduce": reduce}
    natives = [f"aten.max_pool{n}d_with_indices"] * (reduce == "max" and n > 1)
    adaptive = [*each("adaptive_{}", names), f"aten.adaptive_{reduce}_pool{n}d"]
    return [
        step(names + natives, partial(pool.pool, **options)),
        step(adaptive, partial(interpolate.adaptive_pool, **options), autocast="composite"),
    ]


def _fill(name: str, distribution: Any) -> Row:
    rule = partial(random.fill, distribution=distribution)
    return step(name, rule, always=True, first=Use.OVERWRITTEN)


def _like(name: str, method: Any, distribution: Any) -> Row:
    rule = partial(random.like, method=method, distribution=distribution)
    return step(name, rule, always=True, first=Use.SHAPE)


def _dropouts(name: str, **options: Any) -> list[Row]:
    body = partial(random.other_dropout, **options)
    return [native(f"torch.{name}", body), native(f"torch.{name}_", partial(body, inplace=True))]


_FFTS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
_PARTLY = Use.PARTLY_OVERWRITTEN

# fmt: off
TABLE = [
    # Corresponding elements. A native function that ATen tags as pointwise needs no row.
    _pointwise(
        ["add", "sub", "subtract", "neg", "negative"], ["add", "radd", "iadd", "sub", "isub", "neg"],
        linear="add",
    ),
    _pointwise(["mul", "multiply"], ["mul", "rmul", "imul"], linear="multiply"),
    _pointwise(
        ["div", "divide", "true_divide"], ["div", "idiv", "truediv", "itruediv"], linear="divide"
    ),
    _pointwise([
        "abs", "celu", "complex", "copysign", "elu", "eq", "fake_quantize_per_tensor_affine",
        "floor_divide", "gcd", "ge", "gt", "hardsigmoid", "hardswish", "hardtanh", "heaviside",
        "isclose", "lcm", "le", "leaky_relu", "logsigmoid", "lt", "mish", "ne", "polar", "pow", "relu",
        "relu6", "rsqrt", "rsub", "selu", "sigmoid", "silu", "tanh", "threshold", "where", "xlogy",
    ], [
        "abs", "and", "eq", "floordiv", "ge", "gt", "iand", "ifloordiv", "ilshift", "imod", "invert",
        "ior", "ipow", "irshift", "ixor", "le", "lshift", "lt", "mod", "ne", "or", "pow", "rand",
        "rdiv", "rfloordiv", "rlshift", "rmod", "ror", "rpow", "rrshift", "rshift", "rsub",
        "rtruediv", "rxor", "xor",
    ]),
    step("masked_fill", elementwise),
    step("masked_fill_", elementwise, first=_PARTLY),
    batch("bucketize", "... -> ..."),
    batch("isin", "... -> ...", "elements"),
    batch("searchsorted", "... _, ... v, ... _ -> ... v", "sorted_sequence input sorter"),

    # Products
    step("F.linear", partial(matmul.by_roles, notation="... i, o i, o -> ... o")),
    step("mm", partial(matmul.by_roles, notation="n i, i o -> n o")),
    step("bmm", partial(matmul.by_roles, notation="b n i, b i o -> b n o")),
    step("mv", partial(matmul.by_roles, notation="n i, i -> n")),
    step("dot", partial(matmul.by_roles, notation="i, i ->")),
    step("outer", partial(matmul.by_roles, notation="n, o -> n o")),
    step("addmm", partial(matmul.addmm, has_batch=False), has_beta=True),
    step("baddbmm", partial(matmul.addmm, has_batch=True), has_beta=True),
    step(["addmv", "addr"], decomposed, has_beta=True),
    composite("addbmm", matmul.addbmm, has_beta=True),
    step(["matmul", "Tensor.__matmul__", "Tensor.__rmatmul__"], matmul.matmul),
    step("einsum", matmul.einsum, autocast="always"),
    step("aten._grouped_mm", matmul.grouped_mm),
    composite("bilinear", matmul.bilinear, autocast="always"),
    step("F.scaled_dot_product_attention", attention.attention, always=True),
    step("linalg.cross", linalg.cross),
    batch(["cdist", "aten._cdist_forward"], "... p _, ... r _ -> ... p r", "x1 x2"),

    # Linear algebra
    matrices(each("linalg.{}", [
        "cholesky", "cholesky_ex", "det", "eig", "eigh", "eigvals", "eigvalsh", "inv", "inv_ex",
        "ldl_factor", "ldl_factor_ex", "lu", "lu_factor", "lu_factor_ex", "matrix_exp",
        "matrix_power", "slogdet", "svd", "svdvals",
    ])),
    matrices(["cholesky", "cholesky_inverse", "geqrf", "logdet", "lu", "pinverse", "qr", "svd"]),
    matrices(["aten._linalg_det", "aten._linalg_eigh", "aten._linalg_slogdet"]),
    matrices(["linalg.pinv", "linalg.matrix_rank"], "... _ _, ..., ..., ... -> ...", "A tol atol rtol"),
    matrices("linalg.householder_product", "... _ _, ... _ -> ...", "input tau"),
    batch("ormqr", "... _ _, ... _, ... _ _ -> ...", "input input2 input3"),
    matrices("cholesky_solve", "... _ k, ... _ _ -> ... _ k", "input input2"),
    matrices(["triangular_solve", "linalg.solve_triangular"], "... _ _, ... _ _ -> ...", "input other"),
    matrices("lu_solve", "... _ k, ... _ _, ... _ -> ... _ k", "input LU_data LU_pivots"),
    matrices("linalg.lu_solve", "... _ _, ... _, ... _ _ -> ...", "LU pivots B"),
    matrices("linalg.ldl_solve", "... _ _, ... _, ... _ k -> ... _ k", "LD pivots B"),
    step("lu_unpack", linalg.lu_unpack),
    step("linalg.solve", linalg.solve),
    step("linalg.solve_ex", partial(linalg.solve, with_info=True)),
    step("linalg.qr", linalg.qr),
    batch("linalg.cond", "... _ _ -> ..."),  # unlike the solvers, it needs a row on an empty rank

    # Transforms
    along(each("fft.{}", _FFTS), "input n dim=-1"),
    along(each("fft.{}2", _FFTS), "input s dim=(-2,-1)"),
    step(each("fft.{}n", _FFTS), linalg.fft_over_several),
    along(["aten._fft_c2c", "aten._fft_c2r", "aten._fft_r2c"], "input dim"),
    batch("stft", "... _ -> ..."),
    batch("istft", "... _ _ -> ..."),

    # Windows
    *(step(f"conv{n}d", partial(conv.convolution, spatial=n)) for n in (1, 2, 3)),
    *(
        step(f"conv_transpose{n}d", partial(conv.convolution, spatial=n, transposed=True))
        for n in (1, 2, 3)
    ),
    composite("aten.convolution", conv.aten_convolution),
    *(row for n in (1, 2, 3) for reduce in ("avg", "max") for row in _pools(n, reduce)),
    step("F.interpolate", interpolate.interpolate, autocast="composite"),
    step("F.unfold", pool.patches),
    step("pixel_unshuffle", pool.pixel_unshuffle),

    # Other layers
    *(
        batch(f"F.max_unpool{n}d", f"...{' _' * n}, ...{' _' * n} -> ...", "input indices")
        for n in (1, 2, 3)
    ),
    *(
        step(
            [f"F.fractional_max_pool{n}d", f"F.fractional_max_pool{n}d_with_indices"],
            partial(pool.fractional_max_pool, spatial=n), always=True,
        )
        for n in (2, 3)
    ),
    batch("aten._upsample_bilinear2d_aa", "b c * -> b c"),
    batch(
        ["F.grid_sample", "grid_sampler", "grid_sampler_2d", "grid_sampler_3d"],
        "b c _ _, b h w _ -> b c h w | b c _ _ _, b d h w _ -> b c d h w", "input grid",
    ),
    batch("F.fold", "... _ _ -> ..."),
    along("F.local_response_norm", "input size alpha beta k dim=1"),
    step(["lstm", "gru", "rnn_tanh", "rnn_relu"], rnn.recurrent, always=True),
    step(["lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"], rnn.cell),
    step("layer_norm", normalization.layer_norm, autocast="composite"),
    step("rms_norm", partial(normalization.layer_norm, is_rms=True), autocast="composite"),
    step("native_layer_norm", normalization.native_layer_norm),
    step("torch.batch_norm", normalization.batch_norm),
    step("torch.instance_norm", partial(normalization.batch_norm, per_sample=True)),
    step("native_batch_norm", partial(normalization.batch_norm, with_statistics=True)),
    composite("aten._native_batch_norm_legit", normalization.legit_batch_norm),
    step("torch.group_norm", normalization.group_norm, autocast="composite"),
    composite([
        "F.batch_norm", "F.gaussian_nll_loss", "F.group_norm", "F.instance_norm", "F.lp_pool1d",
        "F.lp_pool2d", "F.lp_pool3d", "F.normalize", "F.triplet_margin_with_distance_loss",
        "Tensor.__contains__", "module_load", "unravel_index",
    ], decomposition.opened),

    # Reductions
    step("sum", reductions.sum_or_mean),
    step("mean", partial(reductions.sum_or_mean, is_mean=True)),
    step(["any", "aten._is_any_true"], partial(reductions.any_or_all, op="max")),
    step(["all", "aten._is_all_true"], partial(reductions.any_or_all, op="min")),
    step("amax", partial(reductions.extreme, op="max")),
    step("amin", partial(reductions.extreme, op="min")),
    step("argmax", partial(reductions.extreme, op="max", gives_index=True)),
    step("argmin", partial(reductions.extreme, op="min", gives_index=True)),
    composite("max", partial(reductions.max_or_min, op="max")),
    composite("min", partial(reductions.max_or_min, op="min")),
    step("topk", topk.topk),
    along("prod", "input dim keepdim=False", scans.prod),
    composite("bincount", histograms.bincount),
    composite("histc", histograms.histc),
    step("one_hot", histograms.one_hot),

    # Norms
    step("linalg.vector_norm", norms.vector_norm, autocast="always"),
    composite("var", norms.var_or_std),
    composite("std", partial(norms.var_or_std, is_std=True)),
    composite("var_mean", partial(norms.with_mean, spread=torch.var)),
    composite("std_mean", partial(norms.with_mean, spread=torch.std)),
    composite("cov", norms.cov),
    composite("corrcoef", partial(norms.cov, normalizes=True)),
    composite("aten._weight_norm", norms.weight_norm),

    # Scans, and orders
    along("cumsum", "input dim", partial(scans.scan, op="sum")),
    along("cumprod", "input dim", partial(scans.scan, op="prod")),
    along("cummax", "input dim", partial(scans.scan, op="max")),
    along("cummin", "input dim", partial(scans.scan, op="min")),
    along("logcumsumexp", "input dim", partial(scans.scan, op="logsumexp")),
    along(["sort", "argsort"], "input dim=-1"),
    along(["median", "nanmedian", "hash_tensor"], "input dim keepdim=False"),
    along("mode", "input dim=-1 keepdim=False"),
    along("kthvalue", "input k dim=-1 keepdim=False"),
    step(["quantile", "nanquantile"], linalg.quantile),

    # Softmax and losses
    step("softmax", softmax.softmax, autocast="composite"),
    step("log_softmax", partial(softmax.softmax, is_log=True), autocast="composite"),
    composite("aten._softmax", partial(softmax.aten_softmax, method=torch.softmax)),
    composite("aten._log_softmax", partial(softmax.aten_softmax, method=torch.log_softmax)),
    step("logsumexp", softmax.logsumexp, autocast="composite"),
    step("F.cross_entropy", cross_entropy.cross_entropy),
    composite("F.nll_loss", partial(cross_entropy.of_indices, kind=cross_entropy.GivenLogProbs)),
    composite("F.linear_cross_entropy", cross_entropy.linear_cross_entropy),
    step(
        ["F.binary_cross_entropy", "F.binary_cross_entropy_with_logits"],
        partial(losses.reduced_after, rule=elementwise, same_shape=True),
    ),
    step(
        ["F.huber_loss", "F.kl_div", "F.smooth_l1_loss", "F.soft_margin_loss"],
        partial(losses.reduced_after, rule=elementwise),
    ),
    step("F.multilabel_margin_loss", partial(losses.reduced_after, rule=partial(
        batched.by_notation, notation="b _, b _ -> b", parameters="input target"
    ))),
    step("F.multi_margin_loss", partial(
        losses.reduced_after, rule=losses.multi_margin
    ), autocast="composite"),
    step("F.ctc_loss", losses.ctc),

    # Reading by index
    composite("gather", gather.gather),
    composite("index_select", gather.index_select),
    composite("F.embedding", gather.embedding),
    composite("aten.embedding", gather.aten_embedding),
    composite("F.embedding_bag", embedding_bag.embedding_bag),
    view("Tensor.__getitem__", getitem.get),
    composite(["aten.index", "aten._unsafe_index"], getitem.aten_index),
    step("take", gather.take),
    composite("masked_select", masks.masked_select),
    composite(["nonzero", "argwhere"], masks.nonzero),
    composite("repeat_interleave", masks.repeat_interleave),

    # Writing by index
    composite(
        "Tensor.__setitem__", getitem.assign, first=_PARTLY, is_blind=True,
        is_held_alone=slicing.is_held_alone,
    ),
    *_writing("index_put", getitem.index_put, _PARTLY),
    *_writing("index_add", scatter.by_slices),
    *_writing("index_reduce", scatter.by_slices),
    *_writing("index_copy", scatter.by_slices, _PARTLY),
    *_writing("index_fill", scatter.by_slices, _PARTLY),
    *_writing("scatter", scatter.scatter, _PARTLY),
    *_writing("scatter_reduce", scatter.scatter),
    *_writing("put", scatter.put, _PARTLY),
    *_writing("masked_scatter", scatter.masked_scatter, _PARTLY),
    composite("scatter_add", scatter.scatter_add),
    composite("slice_scatter", scatter.slice_scatter),
    composite("diagonal_scatter", scatter.diagonal_scatter),
    *(
        composite(f"{method.__name__}_", partial(writes.from_new, method=method))
        for method in (
            Tensor.addbmm, Tensor.addmm, Tensor.addmv, Tensor.addr, Tensor.baddbmm, Tensor.cumprod,
            Tensor.cumsum, Tensor.renorm, Tensor.scatter_add, Tensor.tril, Tensor.triu,
        )
    ),

    # By position
    step("flip", rearranging.flip),
    step("roll", rearranging.roll),
    step("repeat", rearranging.repeat),
    step("fill_diagonal_", rearranging.fill_diagonal_, first=_PARTLY),
    step(["F.pad", "aten.pad", "constant_pad_nd"], pad.pad, autocast="composite"),
    step(each("aten.reflection_pad{}d", (1, 2, 3)), partial(pad.pad, mode="reflect")),
    step(each("aten.replication_pad{}d", (1, 2, 3)), partial(pad.pad, mode="replicate")),
    step("cat", cat.cat),

    # Views
    view("Tensor.view", views.view_),
    view("reshape", views.reshape),
    view("flatten", views.flatten),
    view("unflatten", views.unflatten),
    view(["permute", "transpose", "t", "movedim", "Tensor.T", "Tensor.mT"], views.permute),
    view(["Tensor.H", "Tensor.mH", "unbind"], decomposed),
    view("unsqueeze", views.unsqueeze),
    view("squeeze", views.squeeze),
    view("squeeze_", partial(views.in_place, rule=views.squeeze, method=Tensor.squeeze)),
    view("unsqueeze_", partial(views.in_place, rule=views.unsqueeze, method=Tensor.unsqueeze)),
    *(
        view(f"{method.__name__}_", partial(views.in_place, rule=views.permute, method=method))
        for method in (Tensor.transpose, Tensor.t, Tensor.swapaxes, Tensor.swapdims)
    ),
    view("Tensor.expand", views.expand),
    native("Tensor.view_as", lambda _, x, other: x.view(other.shape)),
    native("Tensor.reshape_as", lambda _, x, other: x.reshape(other.shape)),
    native("Tensor.expand_as", lambda _, x, other: x.expand(other.shape)),
    view(["real", "imag", "conj", "aten._conj"], strided.of_each_element),
    view("view_as_real", strided.view_as_real),
    view("view_as_complex", strided.view_as_complex, autocast="always"),
    view("Tensor.unfold", strided.unfold),
    composite("diagonal", strided.diagonal, is_blind=True),
    composite(
        ["as_strided", "as_strided_copy"],
        partial(strided.as_strided, parameters="input size stride storage_offset"),
    ),
    composite(
        "as_strided_scatter",
        partial(strided.as_strided, parameters="input src size stride storage_offset"),
    ),
    step("as_strided_", strided.as_strided_),
    view("narrow", slicing.narrow),
    composite("aten.slice", slicing.aten_slice, is_blind=True),
    composite("aten.alias", lambda _, x: x[...], is_blind=True),
    composite("select", slicing.select, is_blind=True),
    view(["split", "split_with_sizes", "chunk", "tensor_split"], slicing.split),
    view(each("unsafe_{}", ["split", "split_with_sizes", "chunk"]), slicing.split),

    # Casts, fills, and new tensors
    step(["detach", "Tensor.data"], casts.detach, always=True),
    view(["positive", "resolve_conj", "resolve_neg"], casts.cast),
    view("clone", casts.clone, keeps_values=True),
    view("Tensor.contiguous", casts.contiguous, keeps_values=True, always=True),
    view(each("Tensor.{}", ["to", "cpu", "cuda", "type_as"]), casts.cast, keeps_values=True),
    view(each("Tensor.{}", [
        "bfloat16", "bool", "byte", "cdouble", "cfloat", "chalf", "char", "double", "float", "half",
        "int", "long", "mtia", "pin_memory", "short", "type", "xpu",
    ]), casts.cast),
    composite("aten._to_copy", casts.to_copy, is_blind=True),
    step("copy_", casts.copy_, first=Use.OVERWRITTEN),
    step("fill_", casts.fill_, first=Use.OVERWRITTEN),
    step("zero_", casts.zero_, first=Use.OVERWRITTEN),
    step(["empty_like", "zeros_like", "ones_like", "full_like"], casts.like, first=Use.SHAPE),
    step(["new_empty", "new_zeros", "new_ones", "new_full"], casts.new, first=Use.SHAPE),
    step("new_empty_strided", decomposed, first=Use.SHAPE),
    native("new_tensor", casts.new_tensor),

    # Sparse tensors
    step("to_dense", sparse.to_dense),
    step("coalesce", sparse.coalesce),
    step("to_sparse", sparse.to_sparse),
    step("sparse_mask", sparse.sparse_mask),
    composite("Tensor.indices", partial(sparse.entries, part="indices", is_public=True)),
    composite("Tensor.values", partial(sparse.entries, part="values", is_public=True)),
    composite("Tensor._indices", partial(sparse.entries, part="indices")),
    composite("Tensor._values", partial(sparse.entries, part="values")),
    composite("Tensor._nnz", partial(sparse.entries, part="count")),
    composite("is_coalesced", sparse.is_coalesced),

    # Random numbers
    _fill("bernoulli_", distributions.bernoulli),
    _fill("cauchy_", distributions.cauchy),
    _fill("exponential_", distributions.exponential),
    _fill("geometric_", distributions.geometric),
    _fill("log_normal_", distributions.log_normal),
    _fill("normal_", distributions.normal),
    _fill("random_", distributions.integers),
    _fill("uniform_", distributions.uniform),
    _like("rand_like", Tensor.uniform_, distributions.uniform),
    _like("randint_like", Tensor.random_, distributions.integers),
    _like("randn_like", Tensor.normal_, distributions.normal),
    step("bernoulli", partial(random.keyed, distribution=random.by_chances), always=True),
    step("normal", partial(random.keyed, distribution=random.around_means), always=True),
    native("native_dropout", random.native_dropout),
    step([
        "binomial", "poisson", "rrelu", "rrelu_", "aten._standard_gamma",
    ], random.elementwise, always=True),
    batch("aten._sample_dirichlet", "... _ -> ...", random=True),
    step("multinomial", multinomial.multinomial, always=True),
    step(["svd_lowrank", "pca_lowrank", "lobpcg"], gathering.seeded_on_replicas, always=True),
    step([
        "F.dropout1d", "F.dropout2d", "F.dropout3d", "F.alpha_dropout", "F.feature_alpha_dropout",
        "F.gumbel_softmax", "F.multi_head_attention_forward",
    ], random.opened, always=True),
    direct("F.dropout", random.dropout),
    *_dropouts("dropout", by_channel=False, is_alpha=False),
    *_dropouts("alpha_dropout", by_channel=False, is_alpha=True),
    *_dropouts("feature_dropout", by_channel=True, is_alpha=False),
    *_dropouts("feature_alpha_dropout", by_channel=True, is_alpha=True),
    direct("init.constant_", partial(random.initialize, method=Tensor.fill_)),
    direct("init.normal_", partial(random.initialize, method=Tensor.normal_)),
    direct("init.uniform_", partial(random.initialize, method=Tensor.uniform_)),
    direct("init.kaiming_uniform_", partial(random.initialize, method=random.kaiming_uniform)),

    # What a tensor says of itself
    Row([
        "dense_dim", "detach_", "device", "dim", "dtype", "element_size", "get_device", "grad_dtype",
        "is_complex", "is_conj", "is_cpu", "is_cuda", "is_distributed", "is_floating_point",
        "is_inference", "is_ipu", "is_leaf", "is_maia", "is_meta", "is_mkldnn", "is_mps", "is_mtia",
        "is_neg", "is_nested", "is_pinned", "is_quantized", "is_shared", "is_signed", "is_sparse",
        "is_sparse_csr", "is_vulkan", "is_xla", "is_xpu", "itemsize", "layout", "ndim", "ndimension",
        "output_nr", "record_stream", "register_post_accumulate_grad_hook", "requires_grad",
        "requires_grad_", "result_type", "retains_grad", "share_memory_", "sparse_dim",
        "storage_offset", "storage_type", "Tensor.__dir__", "Tensor.__hash__", "Tensor.grad_dtype=",
        "Tensor.name", "Tensor.requires_grad=", *tensors.PRIVATE_FACTS,
    ], Rule(Way.AS_PIECE)),
    step([
        "Tensor.shape", "Tensor.size", "Tensor.stride", "Tensor.nbytes", "Tensor.__len__", "numel",
        "nelement", "Tensor.is_contiguous", "dim_order", "aten.sym_size", "aten.sym_stride",
        "aten.sym_numel",
    ], metadata.fact, always=True),
    native("is_same_size", lambda _, x, other: x.shape == other.shape),
    native(["item", "tolist", "is_nonzero", "aten._local_scalar_dense"], metadata.value),
    direct(each("Tensor.__{}__", ["bool", "int", "float", "complex", "index"]), metadata.value),
    direct("Tensor.__format__", metadata.as_text),
    composite("equal", metadata.equal),
    composite("allclose", metadata.allclose),

    # Optimizers
    *(
        native(name, partial(optimizers.foreach, single=single))
        for name, single in tensors.foreach_functions().items()
    ),
    step(tensors.FUSED_OPTIMIZERS, optimizers.fused, always=True, updated_lists=slice(None)),
    step("aten._amp_foreach_non_finite_check_and_unscale_", optimizers.unscale, updated_lists=slice(2)),

    # Torch's decompositions of these have other gradients or dtypes than the functions themselves.
    along("aten._safe_softmax", "input dim"),
    composite("torch.fill", lambda _, input, value: input.clone().fill_(value)),
    composite(each("aten.{}", [
        "_batch_norm_with_update", "log_sigmoid_forward", "max_pool2d_with_indices_backward",
        "_log_softmax_backward_data", "_softmax_backward_data",
    ]), gathering.gathered),

    # Quantized weights
    step("ops.anyshard.unpack", packed.unpack),
    step(["ops.anyshard.packed_linear", "ops.anyshard.packed_experts"], packed.product),

    # A sharded vocabulary
    composite("vocab.embedding", vocab.embedding, always=True),
    composite("vocab.topk", topk.vocab_topk, always=True),
    composite("vocab.kl_div", vocab.kl_div, always=True),
    composite(
        each("vocab.{}", ["cross_entropy", "linear_cross_entropy", "log_probs", "linear_log_probs"]),
        vocab.loss, always=True,
    ),
]
# fmt: on
