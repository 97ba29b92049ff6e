"""Two hosts made of namespaces, joined by a virtual cable, that cannot share memory.

The tests and the benchmarks use them. Nothing here reaches beyond those namespaces.
"""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

CABLE, FIRST_ADDRESS = "cable", "192.0.2.1"
_SEGMENT = 1448  # bytes of data in a full TCP segment on the cable
_ISOLATE = ["unshare", "--mount", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
_OWN_SHM = ["sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "-"]
# Starts the ranks from $1 to $2, and fails if any does.
_RANKS = """
first=$1 last=$2 status=0 ranks=; shift 2
for rank in $(seq "$first" "$last"); do RANK=$rank "$@" & ranks="$ranks $!"; done
for rank in $ranks; do wait "$rank" || status=1; done
exit $status
"""


class Unavailable(Exception):
    pass


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@contextlib.contextmanager
def two_hosts() -> Iterator[list[str]]:
    names = [f"anyshard-{os.getpid()}-{i}" for i in range(2)]
    with contextlib.ExitStack() as made:
        try:
            subprocess.run([*_ISOLATE, "true"], check=True, capture_output=True)
            for name in names:
                ip("netns", "add", name)
                made.callback(ip, "netns", "delete", name)
            ip(
                "-n",
                names[0],
                "link",
                "add",
                CABLE,
                "type",
                "veth",
                "peer",
                CABLE,
                "netns",
                names[1],
            )
        except (OSError, subprocess.CalledProcessError) as error:
            raise Unavailable(
                f"needs ip, unshare and the right to make namespaces: {error}"
            ) from None
        for i, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{i + 1}/24", "dev", CABLE)
            ip("-n", name, "link", "set", CABLE, "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


@contextlib.contextmanager
def running(
    hosts: Sequence[str], commands: Sequence[Sequence[str]], environment: Mapping[str, str]
) -> Iterator[list[subprocess.Popen[str]]]:
    """One command on each host. To kill its process is to kill the whole host."""
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": CABLE,
        "ANYSHARD_TRANSPORT": "auto",
        **environment,
    }
    with contextlib.ExitStack() as started:
        processes = []
        for host, command in zip(hosts, commands, strict=True):
            isolated = ["ip", "netns", "exec", host, *_ISOLATE, *_OWN_SHM, *command]
            process = subprocess.Popen(isolated, env=environment, stdout=subprocess.PIPE, text=True)
            processes.append(started.enter_context(process))
            started.callback(process.kill)
        yield processes


def as_ranks(command: Sequence[str], counts: Sequence[int]) -> list[list[str]]:
    """Commands for `running`, which start this many ranks of one job on each host."""
    job = [f"WORLD_SIZE={sum(counts)}", f"MASTER_ADDR={FIRST_ADDRESS}", "MASTER_PORT=29500"]
    spans = [(sum(counts[:i]), sum(counts[: i + 1]) - 1) for i in range(len(counts))]
    return [["env", *job, "sh", "-c", _RANKS, "-", str(a), str(b), *command] for a, b in spans]


def bytes_sent(interface: str) -> int:
    """By the calling process's host so far, with the packets' own headers."""
    for line in Path("/proc/self/net/dev").read_text().splitlines():
        name, _, counts = line.partition(":")
        if name.strip() == interface:
            return int(counts.split()[8])
    raise KeyError(interface)


def bytes_sent_once() -> int:
    """On the cable, less what TCP sent again. On a busy machine that reaches a sixth of the rest."""
    lines = Path("/proc/self/net/snmp").read_text().splitlines()
    names, counts = (line.split() for line in lines if line.startswith("Tcp:"))
    return bytes_sent(CABLE) - _SEGMENT * int(counts[names.index("RetransSegs")])
