"""How a group's ranks agree on a transport, in its first call.

The first rank offers a segment of shared memory, the others answer whether they reach it, and it
gives the verdict. This goes through the group's store, so it never mixes with the user's own
collectives. The store may still hold the keys of an earlier group of the same name, so each message
quotes a random token from the one that it replies to.
"""

import contextlib
import json
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

from anyshard import _C
from anyshard._errors import MismatchError, PeerError

_T = TypeVar("_T")
_Message = dict[str, Any]

_WISHES = ("auto", "shm", "c10d", "backend")
_PROBE_EVERY = 0.5
_NO_GLOO = (
    "the ranks could not connect over Gloo, which carries anyshard's headers between hosts, also in "
    "an NCCL job. Set GLOO_SOCKET_IFNAME to the network interface that joins the hosts, as in eth0. "
    "Rank {rank} says: {error}"
)


def wish() -> str:
    return os.environ.get("ANYSHARD_TRANSPORT") or "auto"


def choose(wishes: list[str], problems: list[str]) -> str:
    """The transport for ranks with these wishes, and these reasons for not sharing memory.

    Under the wish "backend" it is chosen as under "auto", and carries only the headers.
    """
    for rank, value in enumerate(wishes):
        if value not in _WISHES:
            raise ValueError(
                "ANYSHARD_TRANSPORT must be auto, shm, c10d or backend, "
                f"but is {value!r} on rank {rank}"
            )
    if "backend" in wishes and (others := [w for w in wishes if w != "backend"]):
        raise MismatchError(
            f"ANYSHARD_TRANSPORT is backend on rank {wishes.index('backend')}, "
            f"but {others[0]} on rank {wishes.index(others[0])}"
        )
    if "shm" in wishes and "c10d" in wishes:
        raise MismatchError(
            f"ANYSHARD_TRANSPORT is shm on rank {wishes.index('shm')}, "
            f"but c10d on rank {wishes.index('c10d')}"
        )
    for rank, problem in enumerate(problems):
        if problem and "shm" in wishes:
            raise RuntimeError(
                f"ANYSHARD_TRANSPORT is shm, but rank {rank} cannot share memory: {problem}. "
                "Set it to auto or c10d."
            )
    return "c10d" if "c10d" in wishes or any(problems) else "shm"


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise PeerError(
            f"the group's store is gone, and with it the process that served it (rank 0, unless "
            f"a launcher did): {error}"
        ) from None


class Rendezvous:
    def __init__(self, group: dist.ProcessGroup) -> None:
        store = group.get_group_store()
        with _store_errors():
            store.check(["anyshard/offer"])  # fails at once where `clone` would keep retrying
            # A connection of its own: the user's may be busy in a wait while the worker needs it.
            self._store = dist.PrefixStore("anyshard", store.clone())  # type: ignore[attr-defined]

    def __call__(self, group: _C.Group) -> _C.Segment | dist.ProcessGroupGloo:
        self._deadline = time.monotonic() + group.timeout().total_seconds()
        with _abandoning(group), _store_errors():
            verdict, segment = self._lead(group) if group.rank == 0 else self._follow(group)
        answers = verdict["answers"]
        name = choose([a["wish"] for a in answers], [a["problem"] for a in answers])
        if name == "shm" and segment is not None:
            return segment
        with _abandoning(group), _store_errors():
            return self._connect_gloo(group, answers[0]["token"])

    def _lead(self, group: _C.Group) -> tuple[_Message, _C.Segment | None]:
        token = secrets.token_hex(16)
        segment, own = _attach(group, token, lambda: _C.Segment.create(_label(token), group.size))
        offer = {"token": token, "pid": os.getpid(), "fd": segment.fd if segment else None}
        self._write("offer", offer)
        answers = {0: own}

        def all_answers() -> _Message | None:
            for rank in sorted(set(range(group.size)) - set(answers)):
                if answer := self._answer(rank, token):
                    answers[rank] = answer
            if len(answers) < group.size:
                return None
            return {"answers": [answers[rank] for rank in range(group.size)]}

        verdict = self._wait(group, all_answers)
        self._write("verdict", verdict)
        return verdict, segment

    def _follow(self, group: _C.Group) -> tuple[_Message, _C.Segment | None]:
        token = secrets.token_hex(16)
        answered, segment = None, None

        def verdict_for_us() -> _Message | None:
            nonlocal answered, segment
            offer, verdict = self._read("offer"), self._read("verdict")
            if verdict and any(answer["token"] == token for answer in verdict["answers"]):
                return verdict
            if offer and offer != answered:
                segment, answer = _attach(group, token, lambda: _open(offer, group.size))
                self._write(f"answer/{group.rank}", {**answer, "offer": offer["token"]})
                answered = offer
            return None

        return self._wait(group, verdict_for_us), segment

    def _connect_gloo(self, group: _C.Group, token: str) -> dist.ProcessGroupGloo:
        # On a thread, because Gloo connects without heeding Ctrl-C or a dead peer.
        arguments = dist.PrefixStore(token, self._store), group.rank, group.size, group.timeout()
        gloo: Future[dist.ProcessGroupGloo] = Future()

        def connect() -> None:
            try:
                gloo.set_result(dist.ProcessGroupGloo(*arguments))
            except RuntimeError as error:
                gloo.set_exception(error)

        def connected() -> dist.ProcessGroupGloo | None:
            # Of two ranks one connects and the other listens, and would until the timeout.
            if gloo.done() and (error := gloo.exception()):
                self._write(f"failure/{token}", {"rank": group.rank, "error": str(error)})
            elif gloo.done():
                return gloo.result()
            if failure := self._read(f"failure/{token}"):
                raise PeerError(_NO_GLOO.format_map(failure))
            return None

        threading.Thread(target=connect, daemon=True).start()
        return self._wait(group, connected)

    def _wait(self, group: _C.Group, attempt: Callable[[], _T | None]) -> _T:
        pause, next_probe = 1e-4, time.monotonic() + _PROBE_EVERY
        lost: list[int] = []
        # A rank may leave once it has the verdict, so a loss counts only after one more attempt.
        while (result := attempt()) is None:
            if lost:
                raise PeerError(f"rank {lost[0]} is gone: it was killed or exited")
            if time.monotonic() > self._deadline:
                raise PeerError(
                    f"{self._absent(group)} did not arrive within the group's timeout of "
                    f"{group.timeout().total_seconds():g} s"
                )
            group.check_usable()
            time.sleep(pause)
            pause = min(1.5 * pause, 0.02)
            if time.monotonic() > next_probe:
                next_probe = time.monotonic() + _PROBE_EVERY
                lost = [r for r in range(group.size) if r != group.rank and group.has_lost(r)]
        return result

    def _absent(self, group: _C.Group) -> str:
        offer = self._read("offer")
        if offer is None:
            return "rank 0"
        ranks = [r for r in range(1, group.size) if not self._answer(r, offer["token"])]
        return " and ".join(f"rank {rank}" for rank in ranks) or "a rank"

    def _answer(self, rank: int, offer_token: str) -> _Message | None:
        answer = self._read(f"answer/{rank}")
        return answer if answer and answer["offer"] == offer_token else None

    def _read(self, key: str) -> _Message | None:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def _write(self, key: str, message: _Message) -> None:
        self._store.set(key, json.dumps(message))


@contextlib.contextmanager
def _abandoning(group: _C.Group) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        group.abandon(str(error) or type(error).__name__)
        raise


def _label(token: str) -> str:
    return f"anyshard-{token}"


def _open(offer: _Message, ranks: int) -> _C.Segment:
    if offer["fd"] is None:
        raise OSError("rank 0 has no shared memory to offer")
    return _C.Segment.open(_label(offer["token"]), ranks, offer["pid"], offer["fd"])


def _attach(
    group: _C.Group, token: str, reach: Callable[[], _C.Segment]
) -> tuple[_C.Segment | None, _Message]:
    """This rank's hold on the segment, if it can get one, and its answer."""
    segment, problem = None, ""
    if wish() != "c10d":
        try:
            segment = reach()
            segment.claim(group.rank)
        except OSError as error:
            segment, problem = None, str(error)
    return segment, {"token": token, "wish": wish(), "problem": problem}
