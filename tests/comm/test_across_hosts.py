"""Jobs on two hosts made of namespaces."""

import os
import sys
import time

import pytest

import hosts as network

PROGRAM = """
import os, torch, torch.distributed as dist
import oracle
from anyshard import comm, vocab

dist.init_process_group("gloo")
rank, here = dist.get_rank(), dist.new_group([0, 1])
for seed, name in enumerate(oracle.Case.NAMES * 2):
    oracle.check_gradients(oracle.Case(name, seed, 3, 9001 if seed < 10 else 1), dist.group.WORLD)
loss = vocab.cross_entropy(torch.zeros(2, rank), torch.tensor([0, 2]))
torch.testing.assert_close(loss, torch.tensor(3.0).log())
assert comm.shift(torch.full((100_000,), rank)).eq((rank - 1) % 3).all()
print(f"[rank {rank}: {comm.transport()}, {comm.transport(here) if rank < 2 else None}]")
dist.barrier()
dist.destroy_process_group()
"""
# As in an NCCL job, the user's own backend works, and anyshard's Gloo falls back on loopback.
WITHOUT_AN_INTERFACE = """
import os, torch, torch.distributed as dist
import anyshard

dist.init_process_group("gloo")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
try:
    anyshard.comm.all_reduce(torch.ones(1))
except anyshard.PeerError as error:
    print(error, flush=True)
dist.barrier()
os._exit(0)
"""
ON_THE_BACKEND = """
import os, time, torch, torch.distributed as dist
import anyshard, hosts, test_backend

dist.init_process_group("anyshard")
rank, world = dist.get_rank(), dist.group.WORLD
for seed, name in enumerate(test_backend.CALLS * 4):
    getattr(test_backend.Program(world, seed, seed % 3 == 0), name)()

def bytes_for(x, calls):
    dist.barrier()
    before = hosts.bytes_sent_once(), hosts.bytes_sent("lo")
    dist.barrier()
    for _ in range(calls):
        dist.all_reduce(x)
    dist.barrier()
    assert hosts.bytes_sent("lo") - before[1] < 10_000
    return (hosts.bytes_sent_once() - before[0]) / calls

# Each host must send the other as many bytes as the tensor has, and no more is needed.
assert 0.99 < bytes_for(torch.ones(1 << 20), 5) / (4 << 20) < 1.05
assert bytes_for(torch.ones(0), 200) < 600

os.write(1, b"ready\\n")
x = torch.ones(1 << 20)
try:
    while True:
        dist.all_reduce(x) if os.environ["CALL"] == "all_reduce" else dist.recv(x, 3 - rank)
except anyshard.PeerError as error:
    os.write(1, f"{time.time()} {error}\\n".encode())
"""


@pytest.fixture
def hosts():
    try:
        with network.two_hosts() as names:
            yield names
    except network.Unavailable as error:
        pytest.skip(str(error))


def started(hosts, commands, **environment):
    path = os.pathsep.join(sys.path)
    return network.running(hosts, commands, {"PYTHONPATH": path, **environment})


def output_on(hosts, tmp_path, program):
    (tmp_path / "program.py").write_text(program)
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr {network.FIRST_ADDRESS} "
    options = [f"{torchrun} --node-rank {i} --nproc-per-node {2 - i}".split() for i in range(2)]
    commands = [[sys.executable, *each, tmp_path / "program.py"] for each in options]
    with started(hosts, commands) as nodes:
        output = "".join(node.communicate(timeout=240)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0]
    return output


@pytest.mark.parametrize(
    ("counts", "call"),
    [
        ((2, 2), "all_reduce"),
        pytest.param((2, 2), "recv", marks=pytest.mark.long),
        pytest.param((3, 1), "all_reduce", marks=pytest.mark.long),
    ],
)
def test_the_backend_sends_each_byte_once_and_outlives_no_host(hosts, counts, call):
    commands = network.as_ranks([sys.executable, "-c", ON_THE_BACKEND], counts)
    with started(hosts, commands, CALL=call) as nodes:
        for node, count in zip(nodes, counts, strict=True):
            assert [node.stdout.readline() for _ in range(count)] == ["ready\n"] * count
        time.sleep(0.3)
        nodes[1].kill()
        killed, lines = time.time(), nodes[0].communicate(timeout=60)[0].splitlines()
    assert len(lines) == counts[0]
    assert all(float(line.split()[0]) - killed < 2 and "is gone" in line for line in lines)


def test_a_job_that_does_not_name_gloos_interface_is_told_to_on_every_rank(hosts, tmp_path):
    output = output_on(hosts, tmp_path, WITHOUT_AN_INTERFACE)
    assert output.count("Set GLOO_SOCKET_IFNAME") == 3


def test_torchrun_on_two_hosts_chooses_c10d_between_them_and_shm_within_one(hosts, tmp_path):
    output = output_on(hosts, tmp_path, PROGRAM)
    for line in ("[rank 0: c10d, shm]", "[rank 1: c10d, shm]", "[rank 2: c10d, None]"):
        assert line in output
