"""What ranks that are doing different work tell each other: their wishes, and their errors."""

import contextlib
from collections.abc import Sequence

from anyshard import _C
from anyshard._errors import MismatchError, PeerError

NONE = -1  # in place of a layer's number
_WORKING, _DONE, _FAILED = range(3)


def exchange(
    group: _C.Group, caller: str, *, is_done: bool = False, wish: int = NONE, offer: int = NONE,
    error: BaseException | None = None,
) -> tuple[bool, Sequence[int], Sequence[int]]:  # fmt: skip
    """Gives whether all ranks are done, the layer that each wants, and the layer for which each has
    gradients. If any rank has an `error`, all raise, and the group stays usable."""
    own = _FAILED if error else _DONE if is_done else _WORKING, wish, offer
    states, wishes, offers = zip(*_C.share(group, own, caller, ""), strict=True)
    if _FAILED in states:
        rank, words = states.index(_FAILED), list(f"{error!a}".encode()[:500])
        text = bytes(_C.share(group, words + [0] * (500 - len(words)), caller, "")[rank])
        raise MismatchError(
            f"{caller} has ended on all ranks, and no gradient has changed, since rank {rank} of its "
            f"group raised {text.rstrip(bytes(1)).decode()}"
        )
    return set(states) == {_DONE}, wishes, offers


def end_copy(groups: Sequence[_C.Group], caller: str, error: BaseException | None) -> None:
    """Ends a session alike on the ranks that share a copy of the model. Without an `error` of its
    own, a rank raises if another has one.

    The others may be in any collective of theirs. That one then raises, and they come here too.
    """
    if error and (len(groups) > 1 or isinstance(error, KeyboardInterrupt | PeerError)):
        for group in groups:  # no message could reach a rank that waits in another of these
            group.abandon_soon(f"{caller} raised {error!a}")
        return
    for group in groups:
        heard = None
        if error:
            with contextlib.suppress(Exception):
                _C.refuse(group, RuntimeError(f"{caller} raised {error!a}"))
        while True:
            try:
                _C.share(group, [], f"the end of {caller}", "")
                break
            except (MismatchError, PeerError) as refusal:
                heard = heard or refusal
                if len(groups) > 1 or not _is_usable(group):
                    break
        if heard and not error:
            if len(groups) > 1:
                end_copy(groups, caller, heard)
            raise heard


def _is_usable(group: _C.Group) -> bool:
    try:
        group.check_usable()
    except (MismatchError, RuntimeError):
        return False
    return True
