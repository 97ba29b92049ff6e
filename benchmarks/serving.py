"""`python -m anyshard serve` on 2 ranks, against `transformers serve`, and over many requests."""

import collections
import contextlib
import functools
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from typing import Any

import psutil
import torch
import transformers

from llama import NAME
from timing import Row

CLIENTS, PEER = 16, "transformers serve, 2 threads"
_OURS = [sys.executable, *f"-m anyshard serve {NAME} --ranks 2 --dtype float32".split()]
# Its default cache is most of the memory, and makes it slower.
_THEIRS = f"""transformers serve {NAME} --continuous-batching --dtype float32 --device cpu
    --host 127.0.0.1 --log-level warning --cb-num-blocks 64 --cb-max-batch-tokens 256""".split()


@contextlib.contextmanager
def _running(command: list[str], threads: int) -> Iterator[tuple[Any, psutil.Process]]:
    import openai

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0)
    with subprocess.Popen(
        [*command, "--port", str(port)], env=environment, stdout=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(openai.APIConnectionError):
                    client.models.list()
                    break
                time.sleep(0.5)
            assert server.poll() is None, f"{command} has ended"
            yield client, psutil.Process(server.pid)
        finally:
            server.terminate()


def _prompt(chance: random.Random) -> str:
    words = topics["types"].split()
    start = chance.randrange(len(words) - 60)
    return " ".join(words[start : start + chance.randint(10, 60)])


def _load(client: Any, seed: int) -> tuple[float, list[str]]:
    """Each client sends 3 requests, each after a random pause. Gives the seconds for a token."""

    def one_client(number: int) -> list[Any]:
        chance, answers = random.Random(1000 * seed + number), []
        for _ in range(3):
            time.sleep(chance.expovariate(4))
            answers.append(
                client.completions.create(
                    model=NAME,
                    prompt=_prompt(chance),
                    max_tokens=chance.randint(16, 64),
                    temperature=0,
                )
            )
        return answers

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as threads:
        answers = [x for each in threads.map(one_client, range(CLIENTS)) for x in each]
    tokens = sum(x.usage.completion_tokens for x in answers)
    return (time.perf_counter() - start) / tokens, [x.choices[0].text for x in answers]


def clients() -> Iterator[Row]:
    with (
        _running(_OURS, 1) as (floats, _),
        _running([*_OURS, "--bits", "8"], 1) as (packed, _),
        _running(_THEIRS, 2) as (theirs, _),
    ):
        rounds = [[_load(each, seed) for each in (floats, packed, theirs)] for seed in range(4)]
    for (_, ours), _, (_, expected) in rounds:
        assert ours == expected, "the servers' answers differ"
    medians = [
        statistics.median(seconds for seconds, _ in each) for each in zip(*rounds[1:], strict=True)
    ]
    for form, seconds in zip(("float32", "8 bits"), medians, strict=False):
        yield Row(f"a token for {CLIENTS} clients, {form}", PEER, seconds, medians[2], 1.2)


def _memory(server: psutil.Process) -> int:
    return sum(each.memory_full_info().pss for each in (server, *server.children(recursive=True)))


def _request(client: Any, answers: dict[str, list[str]], number: int) -> str:
    """Sends one of a random kind, and gives the kind. Raises if a valid one is lost or wrong."""
    import openai

    chance = random.Random(number)
    prompt, count, draw = chance.choice(list(answers)), chance.randint(1, 12), chance.random()
    ask = functools.partial(client.completions.create, model=NAME, prompt=prompt, temperature=0)
    if draw < 0.1:
        faults: list[dict[str, Any]] = [
            {"max_tokens": -1},
            {"max_tokens": 10**6},
            {"prompt": 7},
            {"model": "x"},
            {"top_p": "1"},
        ]
        with contextlib.suppress(openai.BadRequestError):
            ask(**chance.choice(faults))
            raise AssertionError("a malformed request was answered")
        return "malformed"
    if draw < 0.2:
        with ask(max_tokens=500, stream=True) as stream:
            next(stream)
        return "cancelled"
    if draw < 0.25:
        with contextlib.suppress(openai.APITimeoutError):
            ask(max_tokens=500, timeout=chance.uniform(0.01, 0.3))
        return "cancelled"
    chunks = ask(max_tokens=count, stream=True) if draw < 0.6 else [ask(max_tokens=count)]
    text = "".join(each.choices[0].text for each in chunks)
    # A stream keeps back the start of a character.
    assert text.rstrip("\ufffd") == answers[prompt][count].rstrip("\ufffd"), (prompt, count, text)
    return "valid"


def soak() -> Iterator[Row]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    answers = {}
    for prompt in (_prompt(random.Random(seed)) for seed in range(40)):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        new = model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
        answers[prompt] = [tokenizer.decode(new[:n], skip_special_tokens=True) for n in range(13)]
    kinds, memory = collections.Counter[str](), []
    with _running(_OURS, 1) as (client, server), ThreadPoolExecutor(CLIENTS) as threads:
        for start in range(0, 2000, 500):
            kinds.update(
                threads.map(functools.partial(_request, client, answers), range(start, start + 500))
            )
            memory.append(_memory(server))
    print(f"All valid requests were right: {dict(kinds)}")
    yield Row("memory after 2,000 requests", "after 500", memory[-1], memory[0], unit="bytes")
