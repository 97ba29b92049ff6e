"""A Llama of `transformers` in llama.cpp, which `llama-cpp-python` builds for this processor."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from timing import Contender

CONTEXT = 256


def _interleaved(weight: torch.Tensor, heads: int) -> Any:
    """llama.cpp rotates neighbouring pairs of a head, where `transformers` pairs its two halves."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _write(model: Any, file: Path, kind: str | None) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, parameter in model.named_parameters():
        x, theirs = parameter.detach(), names.get_name(name, try_suffixes=(".weight",))
        if (layer := name.split(".")[-2]) in heads:
            x = _interleaved(x, heads[layer])
        if x.dim() > 1 and kind:
            form = gguf.GGMLQuantizationType[kind]
            writer.add_tensor(theirs, gguf.quantize(x.float().numpy(), form), raw_dtype=form)
        elif x.dim() > 1 and x.dtype == torch.bfloat16:
            writer.add_tensor(
                theirs, x.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
        else:
            writer.add_tensor(theirs, x.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Llama:
    """Through its C interface. A `kind` such as "Q8_0" quantizes every matrix."""

    def __init__(self, model: Any, threads: int, kind: str | None = None) -> None:
        import llama_cpp as ll

        ll._logger.set_verbose(False)
        ll.llama_backend_init()
        with tempfile.TemporaryDirectory() as folder:
            _write(model, file := Path(folder, "model.gguf"), kind)
            loaded = ll.llama_model_load_from_file(bytes(file), ll.llama_model_default_params())
        options = ll.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = CONTEXT, threads, threads
        self._ll, self._classes = ll, model.config.vocab_size
        self._context = ll.llama_init_from_model(loaded, options)

    def _forget(self) -> None:
        self._ll.llama_memory_clear(self._ll.llama_get_memory(self._context), False)

    def _logits_after(self, new: list[int]) -> Any:
        ll, given = self._ll, (self._ll.llama_token * len(new))(*new)
        if ll.llama_decode(self._context, ll.llama_batch_get_one(given, len(new))):
            raise RuntimeError("llama.cpp could not decode")
        return np.ctypeslib.as_array(ll.llama_get_logits_ith(self._context, -1), (self._classes,))

    def generate(self, prompt: torch.Tensor, count: int) -> Contender:
        """Greedy decoding, with nothing else in the loop."""

        def run() -> torch.Tensor:
            self._forget()
            tokens = new = prompt[0].tolist()
            for _ in range(count):
                tokens = tokens + (new := [int(self._logits_after(new).argmax())])
            return torch.tensor([tokens])

        return run

    def loss(self, tokens: torch.Tensor) -> float:
        self._forget()
        logits = np.stack([self._logits_after([token]).copy() for token in tokens[:-1].tolist()])
        return torch.nn.functional.cross_entropy(torch.from_numpy(logits), tokens[1:]).item()
