"""Whatever a peer does, nobody hangs. The times here are promises of the API, not speed."""

import atexit
import contextlib
import ctypes
import gc
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import anyshard
import jobs
import oracle
from anyshard import PeerError, comm
from pool import TRANSPORTS

both = pytest.mark.parametrize("transport", TRANSPORTS)


def count_ranks(group=None):
    return int(comm.all_reduce(torch.ones(()), group=group))


@contextlib.contextmanager
def raises_within(seconds, error=PeerError, match=None, *, after=0.0):
    start = time.monotonic()
    with pytest.raises(error, match=match):
        yield
    assert after <= time.monotonic() - start < seconds


def signal_self(number, delay):
    threading.Timer(delay, os.kill, (os.getpid(), number)).start()


def named(transport, message):
    return message if transport == "shm" else None


@both
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("how", ["killed", "exits"])
def test_a_rank_is_gone_before_a_call(transport, victim, how):
    def body(rank):
        count_ranks()
        if rank == victim:
            time.sleep(0.1)
            os._exit(0) if how == "exits" else os.kill(os.getpid(), signal.SIGKILL)
        with raises_within(2, match=named(transport, f"rank {victim} is gone")):
            comm.all_gather(torch.ones(3))
        with raises_within(0.2, match="earlier call"):
            count_ranks()

    jobs.run(body, 4, transport, lost=[victim])


@both
def test_a_rank_is_gone_before_the_groups_first_call(transport):
    def body(rank):
        if rank == 1:
            time.sleep(0.1)
            os._exit(0)
        with raises_within(2, match="rank 1 is gone"):
            comm.all_gather(torch.ones(3), async_op=True).wait() if rank else count_ranks()

    jobs.run(body, 3, transport, lost=[1])


@both
@pytest.mark.parametrize("name", ["all_gather", "all_reduce", "all_to_all"])
def test_a_rank_is_killed_in_the_middle(transport, name):
    def body(rank):
        x = torch.ones(4_000_000)
        count_ranks()
        if rank == 1:
            signal_self(signal.SIGKILL, 0.3)
        with raises_within(2.3, match=named(transport, "rank 1 is gone")):
            while True:
                getattr(comm, name)(x)

    jobs.run(body, 4, transport, lost=[1])


@both
def test_a_rank_dies_during_backward(transport):
    def body(rank):
        y = comm.all_gather(torch.ones(2, requires_grad=True), grad="sum")
        if rank == 1:
            time.sleep(0.1)
            os._exit(1)
        with raises_within(2):
            y.sum().backward()

    jobs.run(body, 2, transport, lost=[1])


def test_a_dead_rank_is_named_while_its_forked_worker_lives():
    def body(rank):
        count_ranks()
        if rank == 1:
            if os.fork() == 0:
                time.sleep(3)
            os._exit(0)
        with raises_within(2, match="rank 1 is gone"):
            count_ranks()

    jobs.run(body, 2, "shm", lost=[1])


@both
@pytest.mark.parametrize("first", [False, True], ids=["later call", "first call"])
def test_a_stopped_rank_times_out(transport, first):
    def body(rank):
        if not first:
            count_ranks()
        if rank == 2:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGSTOP)
        with raises_within(3, match=named(transport, "rank 2 did not arrive"), after=0.8):
            count_ranks()
        with raises_within(0.2):
            comm.all_gather(torch.ones(1), async_op=True).wait()

    jobs.run(body, 3, transport, timeout=1, lost=[2])


@both
def test_a_late_rank_fails_too_and_a_new_group_works(transport):
    def body(rank):
        spare = dist.new_group()
        count_ranks()
        time.sleep(1.5 * rank)
        with raises_within(1.45):
            count_ranks()
        return count_ranks(spare)

    assert jobs.run(body, 2, transport, timeout=1) == [2, 2]


@both
@pytest.mark.parametrize("where", ["first call", "call", "backward", "wait"])
def test_ctrl_c(transport, where):
    def body(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if where != "first call":
            y = comm.all_reduce(torch.ones((), requires_grad=True), grad="sum")
        if rank == 0:
            signal_self(signal.SIGINT, 0.2)
            with raises_within(1.2, KeyboardInterrupt):
                if where == "backward":
                    y.backward()
                handle = comm.all_reduce(torch.ones(()), async_op=where == "wait")
                handle.wait()
        dist.barrier()
        if where == "wait":  # only the wait was interrupted, and the call goes on
            assert (handle.wait() if rank == 0 else count_ranks()) == 2
        elif where != "first call":
            with raises_within(2):
                count_ranks()

    jobs.run(body, 2, transport)


@both
def test_a_groups_first_async_call_returns_before_its_peers_arrive(transport):
    def body(rank):
        if rank == 1:
            dist.barrier()
        handle = comm.all_gather(torch.ones(rank + 1), async_op=True)
        if rank == 0:
            dist.barrier()
        return len(handle.wait())

    assert jobs.run(body, 2, transport) == [3, 3]


@both
def test_destroying_a_group_ends_its_pending_calls(transport):
    def body(rank):
        group = dist.new_group()
        count_ranks(group)
        if rank == 0:
            handle = comm.all_reduce(torch.ones(()), group=group, async_op=True)
            dist.destroy_process_group(group)
            del group
            with pytest.raises(RuntimeError, match="destroyed"):
                handle.wait()
        dist.barrier()

    jobs.run(body, 2, transport)


@pytest.mark.parametrize("limit", [resource.RLIMIT_FSIZE, None], ids=["no memory", "no /proc"])
def test_without_shared_memory_auto_falls_back_and_shm_explains(limit):
    if limit is None and subprocess.run(["unshare", "-m", "true"]).returncode != 0:
        pytest.skip("this user may not make mount namespaces")
    hide = [] if limit else ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none /proc; "$@"', "-"]
    script = f"""
import os, resource, anyshard, pytest, torch
def body():
    if {limit} is not None:
        resource.setrlimit({limit}, (1 << 16, 1 << 16))
    os.environ["ANYSHARD_TRANSPORT"] = "shm"
    with pytest.raises(RuntimeError, match="cannot share memory"):
        anyshard.comm.transport()
    del os.environ["ANYSHARD_TRANSPORT"]
    return anyshard.comm.transport(), len(anyshard.comm.all_gather(torch.ones(100_000)))
assert anyshard.spawn(body, 2) == [("c10d", 200_000)] * 2
"""
    result = subprocess.run([*hide, sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_tiny_dev_shm_does_not_matter():
    if not shutil.which("unshare") or subprocess.run(["unshare", "-m", "true"]).returncode != 0:
        pytest.skip("this user may not make mount namespaces")
    script = """
import anyshard, torch
def body():
    return anyshard.comm.transport(), len(anyshard.comm.all_gather(torch.ones(1 << 22)))
assert anyshard.spawn(body, 2) == [("shm", 1 << 23)] * 2
"""
    shrink = 'mount -t tmpfs -o size=4k none /dev/shm && "$@"'
    subprocess.run(
        ["unshare", "-m", "sh", "-c", shrink, "-", sys.executable, "-c", script], check=True
    )


def segments_of(pid):
    links = []
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            links.append(os.readlink(entry))
    return [link for link in links if "anyshard-" in link]


def test_killing_every_rank_leaves_nothing_behind():
    def body(rank):
        comm.all_gather(torch.ones(1 << 20))
        return segments_of(os.getpid())

    def files():
        system_v = Path("/proc/sysvipc/shm").read_text()
        return set(os.listdir("/dev/shm")), set(os.listdir(tempfile.gettempdir())), system_v

    jobs.run(lambda rank: None, 1)  # the fork server has a folder of its own
    before = files()
    held = jobs.run(body, 3, "shm")  # ends the ranks with SIGKILL
    assert len(held[0]) == 1 and held[0] == held[1] == held[2]
    assert held[0][0].startswith("/memfd:") and held[0][0].endswith("(deleted)")
    assert files() == before


@both
def test_eight_ranks(transport):
    def body(rank):
        for seed, name in enumerate(oracle.Case.NAMES * 3):
            case = oracle.Case(name, seed, 8, scale=3001 if seed < 10 else 1)
            oracle.check_gradients(case, dist.group.WORLD)

    jobs.run(body, 8, transport)


@pytest.mark.internals
@both
def test_groups_and_meshes_leave_no_descriptor_thread_or_memory(transport):
    def usage():
        gc.collect()
        ctypes.CDLL(None).malloc_trim(
            0
        )  # each new thread may get an arena, which keeps what is freed
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), pages * 4096

    def body(rank):
        for step in range(45):
            if step == 5:
                before = usage()
            group = dist.new_group()
            assert comm.all_gather(torch.ones(100_000), group=group, async_op=True).wait().all()
            mesh = dist.DeviceMesh.from_group(group, "cpu")
            x = anyshard.distribute(torch.ones(3, 2), mesh, [anyshard.Shard(0)])
            assert x.redistribute([anyshard.Shard(1)]).sum().item() == 6
            count_ranks()  # neither rank closes its connections while the other still reads
            dist.destroy_process_group(group)
            del group, mesh, x
        after = usage()
        assert after[0] <= before[0] and after[1] <= before[1]
        assert after[2] - before[2] < 12 << 20  # 40 leaked segments would be 20 MiB
        assert len(segments_of(os.getpid())) == (transport == "shm")

    jobs.run(body, 2, transport)


@both
def test_a_group_name_can_be_used_again_on_the_same_store(transport):
    def body(rank):
        store = dist.PrefixStore("again", dist.group.WORLD.get_group_store())
        dist.barrier()
        dist.destroy_process_group()
        for attempt in range(3):
            group = dist.ProcessGroup(store, rank, 2)
            time.sleep(0.1 * (rank == attempt % 2))  # each rank meets the other's stale keys
            assert count_ranks(group) == 2

    jobs.run(body, 2, transport)


@both
def test_dataloader_workers(transport):
    class Collective(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return count_ranks()

    def body(rank):
        options = {"num_workers": 2, "multiprocessing_context": "fork"}
        for _ in range(3):
            pending = comm.all_reduce(torch.ones(500_000), async_op=True)
            for batch in torch.utils.data.DataLoader(range(4), batch_size=2, **options):
                assert len(comm.all_gather(batch)) == 4
            assert pending.wait().eq(2).all()
        if (child := os.fork()) == 0:  # one that runs the exit handlers
            atexit._run_exitfuncs()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        with pytest.raises(RuntimeError, match="forked process"):
            list(torch.utils.data.DataLoader(Collective(), **options))
        return count_ranks()

    assert jobs.run(body, 2, transport) == [2, 2]


def test_a_rank_that_has_finished_may_leave_while_others_go_on():
    def body(rank):
        group = dist.new_group([0, 1, 2])
        count_ranks(group)
        x = torch.ones(50_000_000 if rank == 2 else 5000)
        if rank == 2:  # it stalls in the middle of its piece, for longer than rank 0 takes to look
            wake = f"sleep 0.03; kill -STOP {os.getpid()}; sleep 2; kill -CONT {os.getpid()}"
            subprocess.Popen(wake, shell=True)
        length = len(comm.gather(x, group=group))
        dist.destroy_process_group(group)
        del group
        return length

    assert jobs.run(body, 3, "c10d") == [50_010_000, 0, 0]
