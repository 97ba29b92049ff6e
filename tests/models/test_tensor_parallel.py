"""Unmodified pretrained models follow the unsharded ones in training, and generate alike."""

import argparse
import functools
import sys
from pathlib import Path

import pytest
import torch
import transformers

import anyshard
import jobs
import pool
import tensor_parallel as example
from gpt2_vocab_parallel import read_text

GPT2, LLAMA = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
ARGS = argparse.Namespace(steps=2, save=None, resume=None)
jobs.preload(*(f"transformers.models.{kind}.modeling_{kind}" for kind in ("gpt2", "llama")))
pytestmark = pytest.mark.ranks


@functools.cache
def unsharded(name):
    text = read_text(Path(example.__file__).with_name("sample.txt"))
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(text))
    return tokens, example.fine_tune(example.load(name), tokens, ARGS, None)


def follows(group, name, flat, tokens, expected):
    mesh = torch.distributed.DeviceMesh.from_group(group, "cpu") if flat else pool.mesh_of(group)
    model = example.load(name, mesh)
    outcome = example.fine_tune(model, tokens, ARGS, mesh)
    assert outcome.losses == pytest.approx(expected.losses, abs=1e-3)
    assert outcome.generated == expected.generated
    torch.manual_seed(group.rank())
    options = {
        "do_sample": True,
        "temperature": 0.8,
        "top_p": 0.9,
        "min_p": 0.01,
        "pad_token_id": 0,
    }
    sampled = model.generate(tokens[:16].view(2, 8), max_new_tokens=3, **options).tolist()
    everyones = anyshard.comm.all_gather_list(torch.tensor(sampled), group=group)
    assert all(each.tolist() == sampled for each in everyones)
    if name == LLAMA:
        with anyshard.trace() as forward:
            loss = model(tokens[None, :8], labels=tokens[None, :8]).loss
        with anyshard.trace() as backward:
            loss.backward()
        # Besides the blocks': the embedding's forward, the loss's, and the head's backward.
        each_way = ["all_reduce"] * (2 * model.config.num_hidden_layers + 1)
        assert [call.name for call in forward.calls] == [*each_way, "all_gather"]
        assert [call.name for call in backward.calls] == each_way


@pytest.mark.parametrize(
    ("name", "mesh", "transport"),
    [(GPT2, (3,), "c10d"), (GPT2, (2, 2), "shm"), (LLAMA, (4,), "shm")],
    ids=str,
)  # fmt: skip
def test_training_and_generating(name, mesh, transport):
    tokens, expected = unsharded(name)
    arguments = {"name": name, "flat": len(mesh) == 1, "tokens": tokens, "expected": expected}
    pool.run(follows, torch.Size(mesh).numel(), transport, **arguments)


def test_a_checkpoint_from_5_ranks_resumes_on_2(tmp_path, forked_spawn, monkeypatch):
    def save(group, tokens):
        mesh, args = pool.mesh_of(group), argparse.Namespace(steps=1, save=tmp_path, resume=None)
        return example.fine_tune(example.load(GPT2, mesh), tokens, args, mesh).losses

    tokens, expected = unsharded(GPT2)
    losses = pool.run(save, 5, "shm", tokens=tokens)[0]
    assert losses == pytest.approx(expected.losses[:1], abs=1e-3)
    compared, compare = [], example.compare
    monkeypatch.setattr(
        example, "compare", lambda *given: compared.append(given[0]) or compare(*given)
    )
    monkeypatch.setattr(
        sys, "argv", ["", "--steps", "1", "--ranks", "2", "--resume", str(tmp_path)]
    )
    example.main()
    assert compared[0].losses == pytest.approx(expected.losses[1:], abs=1e-3)
