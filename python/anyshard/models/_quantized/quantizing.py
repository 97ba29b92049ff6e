"""The steps of `load` for a quantized checkpoint, or one that it is to quantize."""

import fnmatch
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from anyshard.models._files.stored import Stored, read, sources_of
from anyshard.models._planning.families import PACKED
from anyshard.models._quantized import layers, rounding
from anyshard.models._quantized.formats import (
    awq,
    bitsandbytes,
    blocks,
    compressed_tensors,
    gptq,
    own,
)
from anyshard.models._quantized.formats.checkpoint import Checkpoint, Config, group_size, require
from anyshard.models._quantized.packing import Box, Matrix, Packing
from anyshard.models._quantized.weights import AsFloats, PackedWeight, packed_weight, turned

_FORMATS: dict[str, Callable[[Checkpoint, Config], Iterator[Matrix]]] = {
    "gptq": gptq.matrices,
    "awq": awq.matrices,
    "compressed-tensors": compressed_tensors.matrices,
    "fp8": blocks.fp8,
    "mxfp4": blocks.mxfp4,
    "bitsandbytes": bitsandbytes.matrices,
    own.METHOD: own.matrices,
}
# The endings of tensors that stand in for a weight, which would else be left random.
_SIGNS = ".qweight", ".qzeros", ".weight_packed", "proj_blocks", ".weight_codes"
_SKIPS = "modules_to_not_convert", "ignore", "llm_int8_skip_modules", "ignored_layers"


def quantization_in(config: Any) -> Config | None:
    text = config.get_text_config() if hasattr(config, "get_text_config") else None
    for each in filter(None, (getattr(x, "quantization_config", None) for x in (config, text))):
        found: Config = each.to_dict() if hasattr(each, "to_dict") else dict(each)
        is_old_bnb = "load_in_4bit" in found
        method = found.get("quant_method", "bitsandbytes" if is_old_bnb else None)
        return found | {"quant_method": getattr(method, "value", method)}
    return None


def _is_skipped(name: str, patterns: Any) -> bool:
    """A pattern names a layer or what holds it. It may have `*`, or follow "re:"."""
    return any(
        re.match(each[3:], name)
        if each.startswith("re:")
        else fnmatch.fnmatchcase(f".{name}.", f"*.{each}.*")
        for each in patterns
    )


def _candidates(model: Any, embeddings: bool, skip: Any) -> Iterator[tuple[str, Tensor, bool]]:
    """The weights that quantizers take: those of products in the lists of layers. Each comes with
    whether it is transposed."""
    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList)]
    chosen = {x for each in lists for x in each.modules() if not isinstance(x, nn.Embedding)}
    if embeddings:
        chosen |= {model.get_input_embeddings(), model.get_output_embeddings()}
    for prefix, module in model.named_modules():
        if module in chosen and not _is_skipped(prefix, skip):
            for name, is_transposed in layers.matrices_in(module).items():
                yield f"{prefix}.{name}", getattr(module, name), is_transposed


def _mark(weight: Tensor, is_transposed: bool, packing_for: Callable[[Any], Packing]) -> Any:
    shape = turned(tuple(weight.shape), is_transposed)
    if shape[-1] % (packing := packing_for(shape)).per_byte:
        return None
    vars(weight)[PACKED] = found = PackedWeight(shape, packing, is_transposed, weight.dtype)
    return found


class Quantization:
    """`stored` is the checkpoint's configuration, and `asked` the user's."""

    def __init__(self, config: Any, asked: Any = None) -> None:
        self.stored, self.rounding = quantization_in(config), None
        self.dequantizes = bool(self.stored and getattr(asked, "dequantize", False))
        if self.stored:
            if (method := self.stored["quant_method"]) not in list(_FORMATS):
                raise ValueError(
                    f"this checkpoint is quantized ({method!a}), and anyshard reads only "
                    f"{', '.join(_FORMATS)}"
                )
            if asked is not None and not self.dequantizes:
                warnings.warn(
                    f"the checkpoint is quantized already ({method}), so quantization_config is unused",
                    stacklevel=3,
                )
        elif asked is not None:
            self.rounding = rounding.rounding_for(asked)

    def __bool__(self) -> bool:
        return bool(self.stored or self.rounding)

    def as_floats(self, tensors: dict[str, Stored], model: Any) -> dict[str, Any]:
        """The checkpoint's tensors, with one that poses as floats for each quantized weight."""
        found, names = dict[str, Any](tensors), model.state_dict().keys()
        if self.stored:
            method = self.stored["quant_method"]
            try:
                matrices = list(_FORMATS[method](Checkpoint(found, names), self.stored))
            except (KeyError, TypeError, AttributeError) as error:
                raise ValueError(f"the settings of {method} are malformed: {error!r}") from error
            if not matrices:
                raise ValueError(f"the configuration says quantized ({method}), but no weight is")
            is_transposed = self._transposed(model)
            for matrix in matrices:
                x = AsFloats(matrix).stored()
                found[matrix.name] = x.transpose(-1, -2) if is_transposed(matrix.name) else x
        unknown = found.keys() - names
        for key in sorted(key for key in unknown if key.endswith(_SIGNS)):
            raise ValueError(
                f"the checkpoint has {key}, which belongs to a quantized weight, but its "
                "configuration has no quantization_config that explains it"
            )
        return found

    def _transposed(self, model: Any) -> Callable[[str], bool]:
        """Formats store a weight as (outputs, inputs), also where the model has it the other way."""
        assert self.stored
        if self.stored["quant_method"] == own.METHOD:
            packings = own.packings_in(self.stored)
            return lambda key: packings[key][1]
        if self.stored["quant_method"] == "mxfp4":
            return lambda key: True
        base = f"{model.base_model_prefix}."
        names = {
            name.removeprefix(base)
            for name, x, is_transposed in _candidates(model, False, ())
            if is_transposed and x.dim() == 2
        }
        return lambda key: key.removeprefix(base) in names

    def mark_read(self, model: Any) -> None:
        """Marks the weights that will be packed, once the checkpoint's tensors are in the model."""
        stored: dict[str, Any] = {
            n: x for n, x in model.named_parameters() if isinstance(x, Stored)
        }
        for name, x in stored.items() if self.stored else ():
            if weight := packed_weight(x):
                vars(x)[PACKED] = weight
            elif any(isinstance(each, AsFloats) for each in sources_of(x)):
                warnings.warn(
                    f"{name} is dequantized, since the model rearranges its groups", stacklevel=2
                )
        if not self.rounding:
            return
        for name, x, weight in self._mark_rounded(model):
            if name in stored:
                values_in = _reader(x, weight.is_transposed)
                matrix = rounding.matrix_of(name, weight.shape, weight.packing, values_in)
                weight.tiles.append(((0,) * x.dim(), matrix))
            else:  # it is tied, or will be initialised
                del vars(x)[PACKED]

    def _mark_rounded(self, model: Any) -> list[tuple[str, Tensor, PackedWeight]]:
        how = self.rounding
        assert how
        skip = *how.skip, *(getattr(model, "_keep_in_fp32_modules", None) or ())
        marked = [
            (name, x, _mark(x, is_transposed, lambda shape: how.packing(shape[-1])))
            for name, x, is_transposed in _candidates(model, how.embeddings, skip)
        ]
        if not any(weight for _, _, weight in marked):
            raise ValueError(
                f"quantization_config finds no layer to quantize in {type(model).__name__}"
            )
        return [each for each in marked if each[2]]

    def mark_expected(self, model: Any) -> None:
        """As `mark_read`, from the configuration alone, for a plan."""
        if self.rounding:
            self._mark_rounded(model)
        elif (config := self.stored) and config["quant_method"] == own.METHOD:
            for key, (packing, is_transposed) in own.packings_in(config).items():
                _mark(model.get_parameter(key), is_transposed, lambda _, given=packing: given)  # type: ignore[misc]
        elif config:
            method = config["quant_method"]
            skip = [each for key in _SKIPS for each in config.get(key) or ()]
            for _, x, is_transposed in _candidates(model, False, skip):
                if x.dim() == 3 if method == "mxfp4" else x.dim() == 2 or method != "bitsandbytes":
                    _mark(x, is_transposed, lambda shape: _expected(config, shape, model.dtype))


def _reader(x: Tensor, is_transposed: bool) -> Callable[[Box], Tensor]:
    def values_in(box: Box) -> Tensor:
        runs = {d: [(s.start, s.stop - s.start)] for d, s in enumerate(turned(box, is_transposed))}
        values = read(x, "cpu", runs)
        return values.mT if is_transposed else values

    return values_in


def _expected(config: Config, shape: tuple[int, ...], dtype: torch.dtype) -> Packing:
    """How a format usually packs a weight."""
    method, width = config["quant_method"], shape[-1]
    if method in ("gptq", "awq"):
        bits = require(config, "bits", [4, 8])
        group = group_size(config.get("group_size"), width)
        return Packing.of(f"int{bits}", group, torch.float16, has_zeros=True)
    if method == "compressed-tensors":
        scheme = compressed_tensors.schemes_in(config)[0]
        code = f"{scheme.get('type', 'int')}{scheme['num_bits']}"
        group = compressed_tensors.block_of(scheme, shape)[1]
        return Packing.of(code, group, dtype, not scheme["symmetric"])
    if method == "fp8":
        return Packing.of("float8", (config.get("weight_block_size") or shape)[-1], torch.float32)
    if method == "mxfp4":
        return Packing.of("e2m1", 32, torch.bfloat16)
    require(config, "load_in_4bit", [True])
    return Packing.of("nf4", 64, torch.float32)


def install(model: Any) -> None:
    """Gives each layer its packed weights, in place of the placeholders that were marked."""
    seen, is_tied = set[Tensor](), False
    for module in list(model.modules()):
        marked = {n: x for n, x in module.named_parameters(recurse=False) if PACKED in vars(x)}
        is_tied |= not seen.isdisjoint(marked.values())
        seen.update(marked.values())
        if marked:
            layers.pack(module, {name: vars(x)[PACKED] for name, x in marked.items()})
    if not any(x.is_floating_point() for x in model.parameters()):  # where `model.dtype` looks
        first = next(each for each in model.modules() if isinstance(each, layers.Packed))
        first.like_weights = nn.Parameter(first.like_weights, requires_grad=False)
    if is_tied:  # they share their parts, and `tie_weights` would look for float weights
        model.tie_weights = _already_tied


def _already_tied(*_: Any, **__: Any) -> None:
    pass
