"""models.load and models.save: the values, the memory that they take, and bad files."""

import contextlib
import io
import json
import re
import resource
import signal
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import anyshard
import jobs
import pool
from anyshard import ShardedTensor
from pool import mesh_of, on_ranks
from small_models import assert_same_step, held, sample, sharded_copy, small_model, whole

models = pytest.importorskip("anyshard.models")  # make gpu-check runs without accelerate too
jobs.preload("anyshard.models", "small_models")
pytestmark = pytest.mark.filterwarnings("ignore:.* stay replicated")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def assert_same_weights(a, b):
    torch.testing.assert_close(
        anyshard.full_state_dict(a), anyshard.full_state_dict(b), rtol=0, atol=0
    )


def tensors_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {k: x for file in files for k, x in safetensors.torch.load_file(file).items()}


@pytest.fixture
def llama(tmp_path):
    """A folder with a small model in several files."""
    small_model("LlamaForCausalLM").save_pretrained(tmp_path / "llama", max_shard_size="100KB")
    return tmp_path / "llama"


@pytest.mark.parametrize(("ranks", "transport"), [(3, "shm"), (4, "c10d")])
@pytest.mark.parametrize("size", ["50GB", "100KB"])
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "MixtralForCausalLM", "BertLMHeadModel"])
@pytest.mark.internals
def test_there_and_back(name, size, ranks, transport, tmp_path):
    """Mixtral's experts are stored one by one, and stacked and joined as they are read."""
    small_model(name).save_pretrained(tmp_path / "in", max_shard_size=size)

    def body(group):
        model = models.load(tmp_path / "in", mesh_of(group))
        plain = getattr(transformers, name).from_pretrained(tmp_path / "in")
        assert type(model) is type(plain) and not model.training and held(model) < 0.6
        assert len(list(model.parameters())) == len(list(plain.parameters()))
        assert_same_weights(model, plain)
        assert_same_step(model, plain, sample(plain))
        model.save_pretrained(tmp_path / "out", max_shard_size=size)
        assert_same_weights(type(plain).from_pretrained(tmp_path / "out"), plain)

    pool.run(body, ranks, transport)
    torch.testing.assert_close(
        tensors_in(tmp_path / "out"), tensors_in(tmp_path / "in"), rtol=0, atol=0
    )
    assert (len(list((tmp_path / "out").glob("*.safetensors"))) > 1) == (size == "100KB")


@pytest.mark.internals
@on_ranks(3, transports=["shm"])
def test_a_new_head_and_other_arguments(group, llama):
    torch.manual_seed(group.rank())
    model, info = models.load(
        llama,
        mesh_of(group),
        model_class=transformers.AutoModelForSequenceClassification,
        shares=(2, 1, 0),
        num_labels=3,
        dtype=torch.bfloat16,
        output_loading_info=True,
    )
    assert info["missing_keys"] == {"score.weight"} and model.dtype == torch.bfloat16
    assert model.model.embed_tokens.weight.placements == (anyshard.Shard(0, (87, 44, 0)),)
    heads = anyshard.comm.all_gather_list(model.score.weight.detach(), group=group)
    assert heads[0].shape == (3, 64) and all(torch.equal(head, heads[0]) for head in heads)


@pytest.mark.internals
@on_ranks(3, transports=["shm"])
def test_a_missing_or_untied_vocabulary(group, llama):
    """The configuration says tied, but the files hold two matrices: transformers then keeps both."""
    model = models.load(llama, mesh_of(group), tie_word_embeddings=True)
    assert_same_weights(model, transformers.LlamaForCausalLM.from_pretrained(llama))
    grown = models.load(llama, mesh_of(group), vocab_size=140, ignore_mismatched_sizes=True)
    assert isinstance(grown.lm_head.weight, ShardedTensor) and whole(grown.lm_head.weight).std() > 0


@on_ranks(2, transports=["shm"])
def test_one_rank_shows_progress(group, llama):
    transformers.logging.enable_progress_bar()
    with contextlib.redirect_stderr(io.StringIO()) as text:
        models.load(llama, mesh_of(group))
    assert ("21/21" in text.getvalue()) if group.rank() == 0 else (text.getvalue() == "")


def test_without_ranks_the_model_is_plain(llama, tmp_path):
    model = models.load(llama)
    assert (
        type(model) is transformers.LlamaForCausalLM
        and models.shard(model) is model
        and held(model) == 1
    )
    models.save(model, tmp_path / "out")
    assert_same_weights(models.load(tmp_path / "out"), model)


def anonymous():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@contextlib.contextmanager
def watching_memory():
    samples, done = [anonymous()], threading.Event()

    def watch():
        while not done.wait(0.001):
            samples.append(anonymous())

    watcher = threading.Thread(target=watch)
    watcher.start()
    yield samples
    done.set()
    watcher.join()


@pytest.mark.parametrize("kind", ["SmolLM2", "experts"])
@pytest.mark.ranks
def test_memory_stays_within_the_share_and_the_largest_tensor(kind, tmp_path):
    """Both are cast as they are read."""
    small_model("MixtralForCausalLM").save_pretrained(tmp_path / "warm")
    name = SMOL
    if kind == "experts":
        sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 3}
        small_model("MixtralForCausalLM", **sizes).bfloat16().save_pretrained(
            name := tmp_path / "in"
        )

    def body(_):
        models.save(models.load(tmp_path / "warm"), tmp_path / "warmed")  # the imports
        with watching_memory() as samples:
            model = models.load(name, dtype=torch.float32)
            models.save(model, tmp_path / "out")
        sizes = [x.nbytes for x in model.parameters()]
        return max(samples) - samples[0], held(model) * sum(sizes), max(sizes)

    for grown, share, largest in jobs.run(body, 3):
        assert 0.5 * share < grown < share + largest
    assert_same_weights(models.load(tmp_path / "out"), models.load(name, dtype=torch.float32))


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def second_file(folder):
    return sorted(folder.glob("*.safetensors"))[1]


def as_pickle(folder):
    torch.save(tensors_in(folder), folder / "pytorch_model.bin")
    for file in folder.glob("model*"):
        file.unlink()


def as_integers(folder):
    state = safetensors.torch.load_file(second_file(folder))
    safetensors.torch.save_file(
        {k: x.to(torch.int8) for k, x in state.items()}, second_file(folder)
    )


DAMAGE = {
    "00002-of": lambda folder: second_file(folder).unlink(),
    "00002-of-.* is truncated": lambda folder: second_file(folder).write_bytes(
        second_file(folder).read_bytes()[:-9]
    ),
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    r"down_proj.weight has shape \(64, 104\) .* needs \(64, 96\)": lambda folder: edit_config(
        folder, intermediate_size=96
    ),
    r"quantized \(gptq\)": lambda folder: edit_config(
        folder, quantization_config={"quant_method": "gptq"}
    ),
    "stored as torch.int8": as_integers,
    "is a pickle": as_pickle,
    "has no Nothing": lambda folder: edit_config(folder, architectures=["Nothing"]),
}


@pytest.mark.parametrize("victims", [{0, 1, 2}, {1}], ids=["everywhere", "on one rank"])
@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_checkpoint_raises_on_every_rank(message, victims, llama, tmp_path):
    small_model("LlamaForCausalLM").save_pretrained(tmp_path / "bad", max_shard_size="100KB")
    DAMAGE[message](tmp_path / "bad")

    def body(group):
        with pytest.raises((OSError, ValueError), match=message):
            models.load(tmp_path / "bad" if group.rank() in victims else llama, mesh_of(group))
        assert held(models.load(llama, mesh_of(group))) < 0.5

    pool.run(body, 3, "shm")


def test_ranks_with_different_versions_of_a_checkpoint(llama, tmp_path):
    other = small_model("LlamaForCausalLM")
    other.model.norm.weight.data += 0.01
    other.save_pretrained(tmp_path / "other")

    def body(group):
        with pytest.raises(anyshard.MismatchError, match="a checkpoint with checksum"):
            models.load([llama, tmp_path / "other"][group.rank()], mesh_of(group))

    pool.run(body, 2, "shm")


@on_ranks(3, transports=pool.BACKENDS)
def test_on_the_route_of_gpus(group, llama, tmp_path):
    model = models.load(llama, mesh_of(group))
    plain = type(model).from_pretrained(llama).to(pool.device())
    inputs = {name: pool.on_device(x) for name, x in sample(plain).items()}
    assert_same_step(model, plain, inputs)
    assert torch.equal(*(x.generate(inputs["input_ids"], max_new_tokens=3) for x in (model, plain)))
    models.save(model, tmp_path / "out")
    assert_same_weights(type(model).from_pretrained(tmp_path / "out"), plain)


@on_ranks(2, transports=["shm"])
def test_arguments_that_contradict_the_mesh(group, llama):
    with pytest.raises(ValueError, match="takes no device_map"):
        models.load(llama, mesh_of(group), device_map="auto")


@contextlib.contextmanager
def files_limited_to(size):
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    signal.signal(signal.SIGXFSZ, handler)


@on_ranks(3, transports=["shm"])
def test_a_failed_save_leaves_the_earlier_one_and_a_good_one_replaces_it(group, llama):
    before = {file.name: file.read_bytes() for file in llama.iterdir()}
    plain = small_model("LlamaForCausalLM", intermediate_size=50)
    model = sharded_copy(group, plain)
    with files_limited_to(100_000), pytest.raises((OSError, ValueError), match="File too large"):
        models.save(model, llama)
    torch.distributed.barrier(group)
    assert {file.name: file.read_bytes() for file in llama.iterdir()} == before
    with pytest.raises((OSError, ValueError), match="config.json"):
        models.save(model, llama / "config.json")
    models.save(model, llama)
    assert sorted(x.name for x in llama.iterdir()) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]
    assert_same_weights(type(plain).from_pretrained(llama), plain)


@on_ranks(2, transports=["shm"])
def test_one_rank_can_save_a_full_state_dict(group, tmp_path):
    plain = small_model("LlamaForCausalLM")
    model = sharded_copy(group, plain)
    if state := anyshard.full_state_dict(model, group_dst=0):
        model.save_pretrained(tmp_path, state_dict=state)
        assert_same_weights(type(plain).from_pretrained(tmp_path), plain)


def real_inputs(name):
    ids = torch.randint(1000, 2000, (2, 9))
    if "vit" in name:
        return {"pixel_values": torch.randn(1, 3, 224, 224), "labels": torch.tensor([3])}
    if "whisper" in name:
        return {"input_features": torch.randn(1, 80, 3000), "labels": ids[:1]}
    return {"input_ids": ids, "labels": ids}


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [SMOL, "openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased",
     "google/vit-base-patch16-224", "openai/whisper-tiny"],
)  # fmt: skip
@on_ranks(5, transports=["shm"])
def test_real_weights(group, name, tmp_path):
    model = models.load(name, mesh_of(group), dtype=torch.float32)
    plain, inputs = type(model).from_pretrained(name, dtype=torch.float32), real_inputs(name)
    assert held(model) < 0.23
    assert_same_step(model, plain, inputs)
    if plain.can_generate():
        del inputs["labels"]
        assert torch.equal(*(x.generate(**inputs, max_new_tokens=5) for x in (model, plain)))
    models.save(model, tmp_path)
    assert_same_weights(type(model).from_pretrained(tmp_path), plain)
