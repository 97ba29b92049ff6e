"""How a group's ranks, or two of them, agree on the links between them.

The first rank offers a segment of shared memory, the others answer whether they reach it, and it
gives the verdict. If some do not, the first rank of each host offers one to its own, and those
first ranks connect over Gloo. This goes through the group's store, so it never mixes with the
user's own collectives. The store may still hold the keys of an earlier group of the same name, so
each message quotes a random token from the one that it replies to.
"""

import contextlib
import json
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch.distributed as dist

from anyshard import _C
from anyshard._errors import MismatchError, PeerError
from anyshard._torch.distributed import backend_like

_T = TypeVar("_T")
_Message = dict[str, Any]
_Gloo: TypeAlias = "dist.ProcessGroupGloo | None"

_WISHES = ("auto", "shm", "c10d", "backend")
_PROBE_EVERY = 0.5
_NO_GLOO = (
    "the ranks could not connect over Gloo, which carries anyshard's headers between hosts, also in "
    "an NCCL job. Set GLOO_SOCKET_IFNAME to the network interface that joins the hosts, as in eth0. "
    "Rank {rank} says: {error}"
)


class _Links(NamedTuple):
    """As in csrc/comm/transport/links.h."""

    hosts: list[list[int]]
    segment: _C.Segment | None
    gloo: _Gloo = None
    watch: _Gloo = None


def host() -> str:
    """A name that is equal for processes that can see each other in /proc. Empty where there is no
    /proc."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def choose(wishes: dict[int, str], problems: dict[int, str]) -> str:
    """The transport for ranks with these wishes, and these reasons for not sharing memory.

    Under the wish "backend" it is chosen as under "auto", and carries only the headers.
    """
    first: dict[str, int] = {}
    for rank, value in wishes.items():
        first.setdefault(value, rank)
        if value not in _WISHES:
            raise ValueError(
                "ANYSHARD_TRANSPORT must be auto, shm, c10d or backend, "
                f"but is {value!r} on rank {rank}"
            )
    for a, b in [*(("backend", other) for other in first if other != "backend"), ("shm", "c10d")]:
        if a in first and b in first:
            raise MismatchError(
                f"ANYSHARD_TRANSPORT is {a} on rank {first[a]}, but {b} on rank {first[b]}"
            )
    for rank, problem in problems.items():
        if problem and "shm" in first:
            raise RuntimeError(
                f"ANYSHARD_TRANSPORT is shm, but rank {rank} cannot share memory: {problem}. "
                "Set it to auto or c10d."
            )
    return "c10d" if "c10d" in first or any(problems.values()) else "shm"


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise PeerError(
            f"the group's store is gone, and with it the process that served it (rank 0, unless "
            f"a launcher did): {error}"
        ) from None


def _own_connection(store: dist.Store) -> dist.Store:
    """A new connection to the store for one of anyshard's threads, since the user's may be blocked
    in a wait."""
    with _store_errors():
        store.check(["offer"])  # fails at once where `clone` would keep retrying
        return store.clone()  # type: ignore[attr-defined, no-any-return]


class Rendezvous:
    """Connects a group's ranks. The group's native state calls its methods.

    The ranks of anyshard's own backend connect when it is made, on the user's thread. Their shared
    memory has room for their channels, so afterwards only pairs on different hosts need the store.
    """

    def __init__(self, store: dist.Store, *, of_backend: bool = False) -> None:
        store = dist.PrefixStore("anyshard", store)
        self._store = store if of_backend else _own_connection(store)
        self._of_backend = of_backend
        self._wish: str | None = None

    def of_all(self, group: _C.Group) -> _Links:
        party = _Party(
            self._store, group, range(group.size), _C.wished_transport(), self._of_backend
        )
        links = party.meet()
        self._wish = party.wish
        if self._of_backend and len(links.hosts) > 1:
            with contextlib.suppress(PeerError):  # its server may be done already
                self._store = _own_connection(self._store)
        return links

    def of_pair(self, group: _C.Group, peer: int, pause: Callable[[], None]) -> _Links:
        """Connects this rank to one other. It runs on the channel's thread, and gives up once the
        channel has no more work."""
        ranks = sorted([group.rank, peer])
        store = dist.PrefixStore(f"pair/{ranks}", self._store)
        party = _Party(store, group, ranks, self._wish or _C.wished_transport(), True, pause)
        links = party.meet()
        with _store_errors():
            party.part()
        return links

    def of_auditor(self, group: _C.Group) -> _Links:
        """Connects the second group of the same ranks, which compares GPU fingerprints in the
        background: see csrc/comm/device/audits.h."""
        store = _own_connection(dist.PrefixStore("auditor", self._store))
        return _Party(
            store, group, range(group.size), self._wish or _C.wished_transport(), False
        ).meet()

    def of_lane(self, like: Any, name: int, sends: bool, gives_up: Callable[[], bool]) -> Any:
        """Connects a two-rank communicator for GPU messages: see csrc/comm/p2p/backend_mail.h. NCCL
        cannot be interrupted while it connects, so the two ends first agree through the store on
        whether both will. The first to set the state decides."""
        try:
            store = _own_connection(dist.PrefixStore(f"lane/{name}", self._store))
            while sends and not store.check(["state"]) and not gives_up():
                time.sleep(0.02)
            state = store.compare_set("state", "", "closed" if sends else "open")
        except (PeerError, dist.DistError):  # the store has gone with the first rank
            return None
        return backend_like(like, store, int(not sends), 2) if state == b"open" else None


class _Party:
    """The ranks that take part in one rendezvous: a whole group, a host's ranks, or a pair. Each is
    known by its position in that list."""

    def __init__(
        self,
        store: dist.Store,
        group: _C.Group,
        ranks: Sequence[int],
        wish: str,
        with_channels: bool,
        pause: Callable[[], None] | None = None,
    ) -> None:
        self._store, self._group, self._ranks, self.wish = store, group, ranks, wish
        self._with_channels, self._pause = with_channels, pause
        self._place, self._size = ranks.index(group.rank), len(ranks)
        self._deadline = time.monotonic() + group.timeout().total_seconds()
        self._token = secrets.token_hex(16)

    def meet(self) -> _Links:
        with self._abandoning():
            answers, segment = self._follow() if self._place else self._lead()
        wishes, problems = (
            {rank: answer[key] for rank, answer in zip(self._ranks, answers, strict=True)}
            for key in ("wish", "problem")
        )
        name = choose(wishes, problems)
        self._token = answers[0]["token"]  # no earlier group knew it, so it names all further keys
        if name == "shm":
            return _Links([list(range(self._size))], segment)
        with self._abandoning():
            apart = "c10d" in wishes.values()
            hosts, segment = self._meet_on_each_host(["" if apart else a["host"] for a in answers])
            firsts = [places[0] for places in hosts]
            gloo = self._connect_gloo("firsts", firsts) if len(hosts) > 1 else None
            if self._with_channels and 1 < len(hosts) < self._size:
                return _Links(
                    hosts, segment, gloo, self._connect_gloo("all", list(range(self._size)))
                )
            return _Links(hosts, segment, gloo)

    def part(self) -> None:
        """Ends a pair's rendezvous. The first rank may be the one that serves the store, so it
        waits until the other is done with that."""
        if self._place:
            self._write(f"{self._token}/done", {})
        else:
            self._wait(lambda: self._read(f"{self._token}/done"))

    def _lead(self) -> tuple[list[_Message], _C.Segment | None]:
        segment, offer, problem = self._make_segment(self._token, self._size)
        self._write("offer", offer)
        answers = self._collect("answer", self._token, self._answer(problem))
        self._write("verdict", answers)
        return answers, segment

    def _follow(self) -> tuple[list[_Message], _C.Segment | None]:
        answered, segment = None, None

        def verdict_for_us() -> list[_Message] | None:
            nonlocal answered, segment
            offer, verdict = self._read("offer"), self._read("verdict")
            if verdict and any(answer["token"] == self._token for answer in verdict):
                return list(verdict)
            if offer and offer != answered:
                segment, problem = self._open_segment(offer, self._place, self._size)
                answer = {**self._answer(problem), "quotes": offer["token"]}
                self._write(f"answer/{self._place}", answer)
                answered = offer
            return None

        return self._wait(verdict_for_us), segment

    def _answer(self, problem: str) -> _Message:
        return {"token": self._token, "wish": self.wish, "problem": problem, "host": host()}

    def _reply(self, kind: str, place: int, token: str) -> _Message | None:
        reply = self._read(f"{kind}/{place}")
        return reply if reply and reply["quotes"] == token else None

    def _collect(self, kind: str, token: str, own: _Message) -> list[_Message]:
        """For the first rank: its own message, and every other's reply to `token`."""
        replies = [own]

        def all_replies() -> list[_Message] | None:
            while len(replies) < self._size and (reply := self._reply(kind, len(replies), token)):
                replies.append(reply)
            return replies if len(replies) == self._size else None

        return self._wait(all_replies)

    def _meet_on_each_host(self, names: list[str]) -> tuple[list[list[int]], _C.Segment | None]:
        """Sets up shared memory on each host. If any rank of a host cannot share memory, each of
        its ranks counts as a host."""
        by_name: dict[str | int, list[int]] = {}
        for place, name in enumerate(names):
            by_name.setdefault(name or place, []).append(place)
        if len(by_name) == self._size:
            return list(by_name.values()), None
        here, segment, problem = by_name[names[self._place] or self._place], None, ""
        key = f"{self._token}/offer/{here[0]}"
        if self._place != here[0]:
            offer = self._wait(lambda: self._read(key))
            segment, problem = self._open_segment(offer, here.index(self._place), len(here))
        elif len(here) > 1:
            segment, offer, problem = self._make_segment(f"{self._token}-{here[0]}", len(here))
            self._write(key, offer)
        report = {"quotes": self._token, "shares": not problem}
        if self._place:
            self._write(f"report/{self._place}", report)
        else:
            reports = self._collect("report", self._token, report)
            self._write(f"{self._token}/shares", [report["shares"] for report in reports])
        shares = self._wait(lambda: self._read(f"{self._token}/shares"))
        hosts: list[list[int]] = []
        for places in by_name.values():
            hosts += [places] if all(shares[p] for p in places) else [[p] for p in places]
        return sorted(hosts), segment if here in hosts else None

    def _make_segment(self, token: str, ranks: int) -> tuple[_C.Segment | None, _Message, str]:
        segment, problem = self._claim(
            0, lambda: _C.Segment.create(f"anyshard-{token}", ranks, self._with_channels)
        )
        offer = {"token": token, "pid": os.getpid(), "fd": segment.fd if segment else None}
        return segment, {**offer, "host": host()}, problem

    def _open_segment(
        self, offer: _Message, place: int, ranks: int
    ) -> tuple[_C.Segment | None, str]:
        def reach() -> _C.Segment:
            if offer["fd"] is None:
                raise OSError("the first rank has no shared memory to offer")
            if offer["host"] != host():
                raise OSError("the first rank is on another host or in another PID namespace")
            label = f"anyshard-{offer['token']}"
            return _C.Segment.open(label, ranks, self._with_channels, offer["pid"], offer["fd"])

        return self._claim(place, reach)

    def _claim(self, place: int, reach: Callable[[], _C.Segment]) -> tuple[_C.Segment | None, str]:
        """Opens the shared segment for this rank, or gives the reason why it cannot."""
        if self.wish == "c10d":
            return None, ""
        try:
            segment = reach()
            segment.claim(place)
        except OSError as error:
            return None, str(error)
        return segment, ""

    def _connect_gloo(self, name: str, places: list[int]) -> _Gloo:
        """Connects the hosts' first ranks over Gloo. The other ranks wait too, so that all hear if
        it fails."""
        gloo: Future[dist.ProcessGroupGloo] = Future()
        store, failure = (
            dist.PrefixStore(f"{self._token}/{name}", self._store),
            f"{self._token}/failure",
        )
        timeout = self._group.timeout()

        def connect() -> None:
            try:
                # A wait blocks the store's connection, which other pairs may need, so use a new
                # one.
                own = _own_connection(store) if self._pause else store
                rank = places.index(self._place)
                gloo.set_result(dist.ProcessGroupGloo(own, rank, len(places), timeout))
            except RuntimeError as error:
                gloo.set_exception(error)

        def connected() -> bool | None:
            # Of two ranks one connects and the other listens. If the first fails, the listener
            # would wait until the timeout, so report the error now.
            if gloo.done() and (error := gloo.exception()):
                self._write(failure, {"rank": self._group.rank, "error": str(error)})
            elif gloo.done() or (self._place not in places and store.check(["connected"])):
                return True
            if message := self._read(failure):
                raise PeerError(_NO_GLOO.format_map(message))
            return None

        if self._place in places:
            # On a thread, because Gloo connects without heeding Ctrl-C or a dead peer.
            threading.Thread(target=connect, daemon=True).start()
        self._wait(connected)
        if self._place == 0 and len(places) < self._size:
            store.set("connected", "")
        return gloo.result() if self._place in places else None

    def _wait(self, attempt: Callable[[], _T | None]) -> _T:
        group, delay, next_probe = self._group, 1e-4, time.monotonic() + _PROBE_EVERY
        lost: list[int] = []
        # A rank may exit as soon as it has read the outcome. So if one is lost, try once more
        # before treating that as a failure.
        while (result := attempt()) is None:
            if lost:
                raise PeerError(f"rank {lost[0]} is gone: it was killed or exited")
            if self._pause:  # those who wait on the channel keep the time
                self._pause()
            elif time.monotonic() > self._deadline:
                raise PeerError(
                    f"{self._absent()} did not arrive within the group's timeout of "
                    f"{group.timeout().total_seconds():g} s"
                )
            group.check_usable()
            time.sleep(delay)
            delay = min(1.5 * delay, 0.02)
            if time.monotonic() > next_probe:
                next_probe = time.monotonic() + _PROBE_EVERY
                lost = [r for r in self._ranks if r != group.rank and group.has_lost(r)]
        return result

    def _absent(self) -> str:
        offer = self._read("offer")
        if offer is None:
            return "rank 0"
        ranks = [r for r in range(1, self._size) if not self._reply("answer", r, offer["token"])]
        return " and ".join(f"rank {rank}" for rank in ranks) or "a rank"

    def _read(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def _write(self, key: str, message: object) -> None:
        self._store.set(key, json.dumps(message))

    @contextlib.contextmanager
    def _abandoning(self) -> Iterator[None]:
        """A failure in the block abandons the group. That of a pair's channel does so only later,
        when a send or a receive needs it."""
        try:
            with _store_errors():
                yield
        except BaseException as error:
            if not self._pause:
                self._group.abandon(str(error) or type(error).__name__)
            raise
