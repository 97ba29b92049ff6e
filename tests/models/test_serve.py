"""python -m anyshard serve, through the `openai` client."""

import contextlib
import http.client
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import gpus
from anyshard._pictures import cli
from small_models import small_model

pytest.importorskip("anyshard.models")
pytest.importorskip("transformers", "5.27")
openai, psutil = pytest.importorskip("openai"), pytest.importorskip("psutil")
pytestmark = pytest.mark.ranks
KEY, LENGTH = "secret", 30_000
TEMPLATE = """{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}
{% endif %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"""
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with a token for each of 131 characters, that never ends by itself."""
    folder = tmp_path_factory.mktemp("model")
    model = small_model("LlamaForCausalLM", max_position_embeddings=LENGTH, eos_token_id=None)
    model.save_pretrained(folder)
    letters = [*map(chr, range(32, 127)), "\n", *map(chr, range(0xE0, 0xE0 + 35))]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(letters)}, []))
    inner.decoder = tokenizers.decoders.Fuse()
    transformers.TokenizersBackend(tokenizer_object=inner, chat_template=TEMPLATE).save_pretrained(
        folder
    )
    return folder


def alone(folder, prompt, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode(prompt)])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return tokenizer.decode(model.generate(ids, max_new_tokens=count)[0, ids.shape[1] :])


@contextlib.contextmanager
def serving(folder, *options, launcher=(), on_gpus=False):
    command = [
        sys.executable,
        *launcher,
        "-m",
        "anyshard",
        "serve",
        folder,
        "--port",
        "0",
        *options,
    ]
    environment = os.environ | ({} if on_gpus else {"CUDA_VISIBLE_DEVICES": ""})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, env=environment, text=True, start_new_session=True, **pipes
    ) as process:
        family = []
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", line)[1])
            family = psutil.Process(process.pid).children(recursive=True)
            url = f"http://127.0.0.1:{port}/v1"
            with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=60) as client:

                def complete(prompt="Once", **options):
                    return client.completions.create(
                        **{"model": str(folder), "prompt": prompt} | options
                    )

                def chat(messages=HELLO, **options):
                    return client.chat.completions.create(
                        model=str(folder), messages=messages, **options
                    )

                yield SimpleNamespace(
                    process=process,
                    family=family,
                    port=port,
                    client=client,
                    complete=complete,
                    chat=chat,
                )
        finally:
            process.kill()
            for each in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()


def ended(server):
    """Its exit code and errors, once none of its processes is left."""
    errors = server.process.communicate(timeout=20)[1]
    alive = psutil.wait_procs(server.family, timeout=1)[1]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
    return server.process.returncode, errors


def ranks_of(server):
    return [each for each in server.family if "spawn_main" in " ".join(each.cmdline())]


def raw(server, method, path, body=None, **headers):
    usual = {"Authorization": f"Bearer {KEY}", "Content_Type": "application/json"}
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", server.port, timeout=20)
    ) as link:
        link.request(
            method, path, body, {k.replace("_", "-"): x for k, x in (usual | headers).items()}
        )
        response = link.getresponse()
        return response.status, response.read().decode()


@pytest.fixture(scope="module")
def server(folder):
    """Its end is a test too: Ctrl-C, as a terminal sends it, with a request open."""
    with serving(
        folder, "--ranks", "2", "--shares", "2,1", "--api-key", KEY, "--max-requests", "8"
    ) as server:
        yield server
        stream = server.complete(max_tokens=LENGTH - 9, stream=True)
        next(stream)
        os.killpg(server.process.pid, signal.SIGINT)
        with pytest.raises(openai.APIError):
            list(stream)
        code, errors = ended(server)
        assert code == 0 and "Traceback" not in errors and "leaked" not in errors, errors


def test_completions_and_chats_side_by_side(server, folder):
    prompts = ["Once", "a", "é" * 300, "1, 2, 3"]
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda prompt: server.complete(prompt, max_tokens=12), prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert (answer.choices[0].text, answer.choices[0].finish_reason) == (
            alone(folder, prompt, 12),
            "length",
        )
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 12)
    expected = alone(folder, "user: Hello\nassistant:", 9)
    assert server.chat(max_completion_tokens=9).choices[0].message.content == expected
    *chunks, last = server.chat(max_tokens=9, stream=True, stream_options={"include_usage": True})
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == expected
    assert last.usage.completion_tokens == 9 and chunks[-1].choices[0].finish_reason == "length"
    assert [each.id for each in server.client.models.list()] == [str(folder)]


def test_sampling_and_stop_words(server):
    options = {"max_tokens": 30, "temperature": 1, "seed": 3}
    text = server.complete(**options).choices[0].text
    assert text != server.complete(**options | {"seed": 4}).choices[0].text
    assert server.complete(max_tokens=4, logit_bias={"33": 100}).choices[0].text == "AAAA"
    # The second begins as the text does and so is held back for a while, and the third at the end.
    stop = [text[10:13], text[2:5] + "€", text[-1] + "€"]
    answer = server.complete(**options, stop=stop)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (text[:10], "stop")
    assert answer.usage.completion_tokens == 13
    for words, expected, reason in [(stop, text[:10], "stop"), (stop[1:], text, "length")]:
        chunks = list(server.complete(**options, stop=words, stream=True))
        assert "".join(each.choices[0].text for each in chunks) == expected
        assert chunks[-1].choices[0].finish_reason == reason
    said = server.chat(**options).choices[0].message.content
    assert server.chat(**options, stop=said[5:8]).choices[0].message.content == said[:5]


@given(
    st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3)
)
def test_stop_words_in_any_pieces(pieces, words):
    from anyshard.models._serving.stop_words import StopWords

    stops, sent, text = StopWords(words), "", ""
    for piece in pieces:
        sent, text = sent + stops.passed(piece), text + piece
        assert stops.has_stopped == any(word in text for word in words)
        if stops.has_stopped:
            assert sent == text[: min(text.index(word) for word in words if word in text)]
            return
        assert sent + stops.held == text


def seconds_of_work(server, seconds):
    def used():
        return sum(
            sum(each.cpu_times()[:2])
            for each in (psutil.Process(server.process.pid), *server.family)
        )

    before = used()
    time.sleep(seconds)
    return used() - before


def test_a_full_queue_is_refused_and_clients_that_leave_cost_nothing(server):
    endless = {"max_tokens": LENGTH - 9}
    with pytest.raises(openai.APITimeoutError):
        server.complete(**endless, timeout=0.3)
    time.sleep(0.3)
    with contextlib.ExitStack() as streams:
        for _ in range(8):
            next(streams.enter_context(server.complete(**endless, stream=True)))
        with pytest.raises(openai.InternalServerError, match="503.*--max-requests"):
            server.complete()
        assert raw(server, "GET", "/health", Authorization="")[0] == 200
    time.sleep(0.5)
    assert seconds_of_work(server, 1) < 0.3
    assert server.complete(max_tokens=1).usage.completion_tokens == 1


def test_bad_requests(server):
    for options, message in [
        ({"model": "distilbert/distilgpt2"}, "pinned to"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": "€"}, "no token"),
        ({"prompt": [1, 2]}, "prompt"),
        ({"prompt": "a" * LENGTH}, "at most 30000"),
        ({"max_tokens": LENGTH, "stream": True}, "exceed the limit, 30000"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"n": 2}, "n: Input should be 1"),
        ({"logprobs": 1}, "logprobs"),
        ({"stop": [""]}, "stop"),
        ({"logit_bias": {"131": 1}}, "the model only 131"),
        ({"extra_body": {"generation_config": '{"custom_generate": "x/y"}'}}, "generation_config"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            server.complete(**options)
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/cat.png"
        for options, message in [
            ({"messages": []}, "messages"),
            ({"messages": [{"role": "tool", "content": "x"}]}, "no tools"),
            (
                {
                    "messages": [
                        {
                            "role": "user",
                            "content": [{"type": "image_url", "image_url": {"url": url}}],
                        }
                    ]
                },
                "content",
            ),
            (
                {"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}},
                "chat_template_kwargs",
            ),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                server.chat(**options)
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()
    path = "/v1/completions"
    for body in (
        b"",
        b"[",
        b"[" * 10**5,
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "\xff"}',
        b'{"prompt": "a", "top_p": NaN}',
    ):
        assert raw(server, "POST", path, body)[0] == 400
    assert raw(server, "POST", path, Content_Length=str(10**10))[0] == 413
    assert raw(server, "POST", path, b"{}", Content_Type="text/plain")[0] == 415
    assert raw(server, "POST", path, b"{}", Authorization="Bearer é")[0] == 401
    assert raw(server, "GET", "/v1/models", Authorization="")[0] == 401
    for other in ("/load_model", "/reset", "/v1/audio/transcriptions"):
        assert raw(server, "POST", other, b'{"model": "x"}')[0] == 404
    assert raw(server, "POST", path, iter([b'{"prompt": "a",', b'"max_tokens": 1}']))[0] == 200


def test_all_its_sockets_are_on_loopback(server):
    processes = psutil.Process(server.process.pid), *server.family
    listening = [x for each in processes for x in each.net_connections() if x.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {}"


@pytest.mark.parametrize(
    ("way", "rank"), [("own", 1), ("own", 0), ("torchrun", 1), ("torchrun", 0)]
)
def test_when_a_rank_dies(way, rank, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        launcher = TORCHRUN.format(probe.getsockname()[1]).split() if way == "torchrun" else ()
    with (
        serving(folder, "--ranks", "2", "--bits", "8", launcher=launcher) as server,
        ThreadPoolExecutor() as threads,
    ):
        assert raw(server, "GET", "/v1/models", Host="example.com")[0] == 403
        waiting = threads.submit(server.complete, max_tokens=LENGTH - 9)
        stream = server.complete(max_tokens=LENGTH - 9, stream=True)
        for _ in range(20):
            next(stream)
        ranks = psutil.Process(server.process.pid).children() if launcher else ranks_of(server)
        sorted(ranks, key=lambda each: each.pid)[rank].kill()
        with pytest.raises(openai.APIError, match="rank|stopping"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match="rank|stopping"):
            waiting.result()
        code, errors = ended(server)
        assert code == 1 and (launcher or f"error: rank {rank} has ended with code -9" in errors), (
            errors
        )


@pytest.mark.gpu
@pytest.mark.cuda
def test_on_gpus(folder):
    with serving(
        folder, "--ranks", str(min(gpus.COUNT, 2)), "--cache-tokens", "999", on_gpus=True
    ) as server:
        assert server.complete(max_tokens=12).choices[0].text == alone(folder, "Once", 12)
        assert all(any("nvidia" in x.path for x in each.memory_maps()) for each in ranks_of(server))
        server.process.terminate()
        assert ended(server)[0] == 0


def test_a_model_that_cannot_be_loaded_is_one_line(tmp_path):
    command = [sys.executable, "-m", "anyshard", "serve", tmp_path, "--ranks", "2", "--port", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (1, f"error: {tmp_path} has no config.json.\n")


def test_bad_commands(folder, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, message in [
            ("", "--ranks must be"),
            ("--ranks 0", "not a positive number"),
            ("--ranks 2 --shares 1,1,1", "share"),
            ("--ranks 2 --api-key=", "must not be empty"),
            (f"--ranks 2 --port {taken.getsockname()[1]}", "cannot listen on 127.0.0.1"),
        ]:
            with (
                mock.patch.object(
                    sys, "argv", ["anyshard", "serve", str(folder), *options.split()]
                ),
                mock.patch("signal.signal"),
                pytest.raises(SystemExit) as exit,
            ):
                cli.main()
            assert exit.value.code and message in capsys.readouterr().err
