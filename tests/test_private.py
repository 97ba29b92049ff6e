"""Each use of PyTorch's private API does what anyshard relies on."""

import pytest
import torch

from anyshard import _private


def test_assert_on_device():
    _private.assert_on_device(torch.tensor(True), "unseen")
    with pytest.raises(RuntimeError, match="seen"):
        _private.assert_on_device(torch.tensor(False), "seen")
