"""A quick, seeded set of random programs. `make fuzz` runs fresh ones."""

import pytest

import fuzz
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
