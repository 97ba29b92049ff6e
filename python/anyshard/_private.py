"""Every call into PyTorch's private API. tests/test_private.py checks each against its purpose."""

import torch
from torch import Tensor


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails when the device gets there, without making the host wait."""
    torch._assert_async(condition, message)
