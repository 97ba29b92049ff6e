"""Two hosts made of namespaces, joined by a virtual cable, that cannot share memory."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
ISOLATE = ["unshare", "--mount", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs ip and unshare")
    names = [f"anyshard-{os.getpid()}-{i}" for i in range(2)]
    try:
        try:
            subprocess.run([*ISOLATE, "true"], check=True, capture_output=True)
            for name in names:
                ip("netns", "add", name)
            ip(
                "-n",
                names[0],
                "link",
                "add",
                "cable",
                "type",
                "veth",
                "peer",
                "cable",
                "netns",
                names[1],
            )
        except subprocess.CalledProcessError as error:
            pytest.skip(f"this user may not make namespaces: {error.stderr.decode().strip()}")
        for i, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{i + 1}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def output_on(hosts, tmp_path, program):
    (tmp_path / "program.py").write_text(program)
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "cable", "PYTHONPATH": str(Path(__file__).parent)}
    env.pop("ANYSHARD_TRANSPORT", None)
    own_shm = ["sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "-"]
    nodes = []
    try:
        for node, name in enumerate(hosts):
            torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {node}"
            torchrun += f" --nproc-per-node {2 - node} --master-addr 192.0.2.1 --master-port 29500"
            command = ["ip", "netns", "exec", name, *ISOLATE, *own_shm, sys.executable]
            command += [*torchrun.split(), tmp_path / "program.py"]
            nodes.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
        output = "".join(node.communicate(timeout=240)[0] for node in nodes)
    finally:
        for node in nodes:
            node.kill()
    assert [node.returncode for node in nodes] == [0, 0]
    return output


def test_a_job_that_does_not_name_gloos_interface_is_told_to_on_every_rank(hosts, tmp_path):
    output = output_on(hosts, tmp_path, WITHOUT_AN_INTERFACE)
    assert output.count("Set GLOO_SOCKET_IFNAME") == 3


def test_torchrun_on_two_hosts_chooses_c10d_between_them_and_shm_within_one(hosts, tmp_path):
    output = output_on(hosts, tmp_path, PROGRAM)
    for line in ("[rank 0: c10d, shm]", "[rank 1: c10d, shm]", "[rank 2: c10d, None]"):
        assert line in output
