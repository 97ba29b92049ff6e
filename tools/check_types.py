"""What mypy infers for a user's calls. `make lint` checks this file, and nothing runs it."""

from typing import assert_type

from torch import Tensor

from anyshard import comm, vocab


def collectives(x: Tensor) -> None:
    assert_type(comm.all_gather(x), Tensor)
    assert_type(comm.all_gather(x, return_sizes=True), tuple[Tensor, list[int]])
    assert_type(comm.all_gather(x, async_op=True).wait(), Tensor)
    assert_type(comm.all_reduce(x, "max", grad="sum"), Tensor)
    assert_type(comm.all_reduce(x, async_op=True).is_completed(), bool)
    assert_type(comm.reduce_scatter(x, async_op=True).wait(), Tensor)
    assert_type(comm.all_to_all(x, 0, 1), Tensor)
    sized = comm.all_to_all(x, return_sizes=True, async_op=True)
    assert_type(sized.wait(), tuple[Tensor, list[int]])


def vocabulary(x: Tensor) -> None:
    assert_type(vocab.cross_entropy(x, x), Tensor)
    assert_type(vocab.topk(x, 1), tuple[Tensor, Tensor])
    assert_type(vocab.log_probs(x, x), Tensor)
    assert_type(vocab.log_probs(x, x, return_lse=True), tuple[Tensor, Tensor])
    assert_type(vocab.linear_log_probs(x, x, x), Tensor)
    both = vocab.linear_log_probs(x, x, x, return_entropy=True, return_lse=True)
    assert_type(both, tuple[Tensor, Tensor, Tensor])
