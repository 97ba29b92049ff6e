"""How the gradients of whole weights come to the parameters' `grad`.

Each whole weight has an autograd node, which adds its gradient to the ranks' sum. All those nodes lead
to one **sink**, which therefore runs after them. It waits for the other ranks, and gives autograd the
parameters' gradients. So hooks, `inputs=` and `torch.autograd.grad` work as usual.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyshard import _C
from anyshard._fully_sharded.session import Kind, Session
from anyshard._fully_sharded.team import team_of
from anyshard._fully_sharded.weights import Settings, Weight
from anyshard._torch.tensors import after_backward, as_pieces, backward_id, run_backward

Gradients = dict[Weight, Tensor]


def _token(weights: Sequence[Weight], backward: Callable[[], Gradients]) -> Tensor:
    """An empty tensor that depends on the parameters. `backward()` gives their gradients."""

    def gradients(_: Tensor) -> list[Tensor | None]:
        found = backward()
        own = [found.pop(x).to(x.dtype) if x in found else None for x in weights]
        deliver(found)
        return own

    with torch.inference_mode(False):
        token = torch.empty(0, device=weights[0].device)
    _C.with_backward([x.param for x in weights], token, "anyshard::fully_sharded", gradients)
    return token


def deliver(gradients: Gradients) -> None:
    """Adds them to the parameters' `grad`, and runs their hooks. It empties `gradients`, so that
    autograd can take each without a copy."""
    if gradients:
        token = _token(list(gradients), lambda: gradients)
        run_backward(
            [token], [token.detach()], [], keep_graph=False, create_graph=False,
            allow_unreachable=True, accumulate_grad=True,
        )  # fmt: skip


def _close_backward(settings: Settings) -> Gradients:
    """Not in the inner backward of reentrant checkpointing, and not within `accumulate`."""
    session: Session | None = team_of(settings).session
    if session and session.kind is Kind.BACKWARD and session.backward == backward_id():
        return session.close()
    return {}


def _sink(session: Session) -> Tensor:
    """One for all the forwards that a backward may go through."""
    team = session.team
    known, weights = team.sink or (lambda: None, None)
    if (token := known()) is None or weights != set(map(id, session.trained)):
        trained = [x for x in session.weights.values() if x in session.trained]
        token = _token(trained, functools.partial(_close_backward, session.settings))
        team.sink = weakref.ref(token), set(map(id, trained))
    return token


def prepare_sink(session: Session) -> None:
    """Makes it before the forward's own nodes. Autograd then runs it after those of reentrant
    checkpointing too, which do not lead to it."""
    if session.kind is Kind.FORWARD and session.trained:
        session.sink = _sink(session)


class _EndOfBackward:
    """Autograd calls it at the end of a pass. After an error it only frees it."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __call__(self) -> None:
        if self._session.team.session is self._session:
            deliver(self._session.close())

    def __del__(self) -> None:
        self._session.error = RuntimeError("an error, which this rank has shown")
        if threading.current_thread() is threading.main_thread():
            self._session.fail(self._session.error)


def open_session(settings: Settings) -> Session | None:
    session: Session | None = team_of(settings).session
    if session and session.kind is Kind.BACKWARD and session.error:
        session.fail(session.error)
        return None
    return session


def session_of_backward(settings: Settings) -> Session:
    """The open session, or a new one that lasts for the running backward."""
    if (session := open_session(settings)) is None:
        session = Session(settings, Kind.BACKWARD)
        session.backward = backward_id()
        after_backward(_EndOfBackward(session))
    return session


def give_history(whole: Tensor, weight: Weight, session: Session) -> None:
    token = _sink(session) if session.kind is not Kind.ACCUMULATE else _leaf(weight.device)

    def backward(grad: Tensor, token: Tensor = token) -> list[None]:  # it keeps the sink alive
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"the gradient of {weight.name}, which is fully sharded, cannot be differentiated "
                "again. Use create_graph only in torch.autograd.grad, for other inputs."
            )
        with as_pieces():
            grad = grad.detach()
        session_of_backward(weight.settings).add(weight, grad)
        return [None]

    _C.with_backward([token], whole, "anyshard::whole_weight_backward", backward)


@functools.cache
def _leaf(device: torch.device) -> Tensor:
    """In place of a sink, where the gradients wait for the end of `accumulate`."""
    with torch.inference_mode(False):
        return torch.empty(0, device=device, requires_grad=True)
