import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gpt2_vocab_parallel
import jobs
from pool import TRANSPORTS

EXAMPLES = Path(__file__).parents[2] / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    "name", ["contrastive_loss", "mixture_of_experts", "sequence_attention", "exact_metrics"]
)
def test_short_examples_match_one_process(name, transport):
    assert max(jobs.run(lambda rank: importlib.import_module(name).main(), 3, transport)) < 2e-5


@pytest.mark.ranks
def test_pretraining_learns_and_matches_one_process():
    def body(rank):
        torch.manual_seed(rank)
        return importlib.import_module("pretrain").main(12)

    first, last, difference = jobs.run(body, 4)[0]
    assert last < 0.8 * first and difference < 1e-6


@pytest.mark.parametrize("torchrun", [False, True], ids=["spawn", "torchrun"])
def test_gpt2(torchrun, tmp_path, forked_spawn, monkeypatch, capfd):
    text = tmp_path / "text.txt"
    text.write_text("Fifty does not divide by three. So it rained.")  # two sentences, three ranks
    script = [gpt2_vocab_parallel.__file__, "--text", str(text), "--steps", "1"]
    if torchrun:
        subprocess.check_call([sys.executable, *TORCHRUN, "--nproc-per-node", "2", *script])
    else:
        monkeypatch.setattr(sys, "argv", script)
        gpt2_vocab_parallel.main()
    output = capfd.readouterr().out

    def figure(name):
        return float(re.search(rf"^{name} +([\d.e+-]+)", output, re.MULTILINE)[1])

    assert f"{2 if torchrun else 3}, over shm" in output
    assert figure("loss difference") < 1e-4
    assert figure("largest gradient difference") < 2e-3
    assert figure("perplexity after 1 steps") < figure("perplexity")
    assert "So it rained." in output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_reads_the_same_however_it_was_saved(encoding, tmp_path):
    (tmp_path / "text").write_bytes("café\r\nau lait\r\n".encode(encoding))
    assert gpt2_vocab_parallel.read_text(tmp_path / "text") == "café\nau lait"


@pytest.mark.parametrize(
    ("content", "message"), [(b" \n", "no text"), (b"caf\xe9", "not UTF-8"), (b"a\0b\0", "NUL")]
)
def test_a_text_that_cannot_be_read(content, message, tmp_path):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        gpt2_vocab_parallel.read_text(tmp_path / "text")
