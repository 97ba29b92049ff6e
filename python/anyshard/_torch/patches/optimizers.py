"""Optimizers."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def share_out_muon(kind: type, for_each_matrix: Callable[..., None]) -> None:
    """For parameters of this `kind`, Muon's step calls `for_each_matrix(parameters, start,
    orthogonalize, finish)`. `start(i)` gives the i-th update, `orthogonalize` takes one whole, and
    `finish(i, update)` applies it."""
    module: Any = importlib.import_module("torch.optim._muon")
    usual = module._single_tensor_muon

    def step(params: list[Tensor], grads: list[Tensor], buffers: list[Tensor], **o: Any) -> None:
        ours = [i for i, x in enumerate(params) if type(x) is kind and not o["has_complex"]]
        rest = sorted(set(range(len(params))) - set(ours))
        usual(*([each[i] for i in rest] for each in (params, grads, buffers)), **o)
        lr = module._to_scalar(o["lr"])

        def start(i: int) -> Tensor:
            grad, buffer = grads[ours[i]], buffers[ours[i]]
            buffer.lerp_(grad, 1 - o["momentum"])
            update = grad.lerp(buffer, o["momentum"]) if o["nesterov"] else buffer.clone()
            return update.bfloat16()

        def orthogonalize(update: Tensor) -> Any:
            return module._zeropower_via_newtonschulz(
                update, o["ns_coefficients"], o["ns_steps"], o["eps"]
            )

        def finish(i: int, update: Tensor) -> None:
            param = params[ours[i]]
            param.mul_(1 - lr * o["weight_decay"])
            param.add_(update, alpha=-module._adjust_lr(lr, o["adjust_lr_fn"], param.shape))

        for_each_matrix([params[i] for i in ours], start, orthogonalize, finish)

    module._single_tensor_muon = step


def around_lbfgs_update(context: Callable[[], Any]) -> None:
    """LBFGS adds its update to the parameters within `context()`."""
    usual = torch.optim.LBFGS._add_grad

    def add(*args: Any) -> None:
        with context():
            usual(*args)

    torch.optim.LBFGS._add_grad = add  # type: ignore[method-assign, assignment]
