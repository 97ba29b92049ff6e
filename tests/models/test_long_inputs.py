"""Unmodified pretrained models, on an input that is cut in space or time."""

import math

import pytest

import jobs
import space_and_sequence as example

jobs.preload(*(f"transformers.models.{x}.modeling_{x}" for x in ("resnet", "wav2vec2", "llama")))


@pytest.mark.parametrize(
    ("kind", "size", "meshes"),
    [("image", 67, [[3], [2, 2]]), ("audio", 1, [[3]]), ("text", 31, [[3, 2]])],
)
def test_they_match_one_process(kind, size, meshes):
    for mesh in meshes:

        def compared(rank, mesh=mesh):
            actual = example.outcome(kind, size, mesh)
            return rank == 0 and example.differences(actual, example.outcome(kind, size, None))

        found = jobs.run(compared, math.prod(mesh), patience=300)[0]
        assert len(found) == 3 and max(found.values()) < 1e-3, found
