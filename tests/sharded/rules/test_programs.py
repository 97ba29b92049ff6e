"""A quick, seeded set of random programs. `make fuzz` runs fresh ones."""

from functools import partial

import pytest

import fuzz
import fuzz_compiled
import pool

COUNTS = {"shm": 80, "c10d": 10, "backend": 10, "gpu": 40}


@pytest.mark.parametrize("transport", pool.EVERYWHERE)
def test_random_programs_match_plain_torch(transport):
    counts = fuzz.run_many(COUNTS[transport], transport)
    refused = sum(count for name, count in counts.items() if name.startswith("refused"))
    assert counts["programs"] == COUNTS[transport]
    assert refused < 0.08 * counts["lines"]
    assert counts["second derivatives"] > 0.2 * counts["programs"]
    if transport == "shm":
        assert all(counts[f"own {habit}: raised"] for habit in ("operand", "number", "gradient"))


@pytest.mark.parametrize(
    ("count", "share"), [(6, 0.5), pytest.param(150, 0.8, marks=pytest.mark.long)]
)
def test_they_do_so_compiled(count, share):
    counts = fuzz.run_many(count, "shm", body=partial(fuzz_compiled.on_rank, backend="aot_eager"))
    assert counts["graphs"] >= 0.8 * count and counts["derivatives"] > 0.2 * count
    assert counts["graphs"] >= counts["checked"] >= share * count
