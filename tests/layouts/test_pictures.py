import contextlib
import io
import os
import re
import sys

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import placement_types as theirs

import anyshard
import gallery
import jobs
from anyshard import Layout, Partial, Replicate, Shard
from anyshard._pictures import cli
from layouts import held, layouts, numbered, ranks_of


def picture(x, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    anyshard.visualize(x, file=file)
    file.seek(0)
    return file.read()


def cells(text):
    """Reads a drawn grid back: the text of each block."""
    for band in re.split(r"^[┌├└].*\n", text, flags=re.MULTILINE)[1:-1]:
        lines = [line.split("│")[1:-1] for line in band.splitlines()]
        yield from (" ".join(" ".join(column).split()) for column in zip(*lines, strict=True))


def check_labels(layout, labels):
    """Each block names exactly the ranks that `take` gives it to, and together they cover all."""
    full, covered = numbered(layout.shape), []
    for label in labels:
        owners, ranges = re.fullmatch(r"ranks? ([\d, ]+) \[(.*)\]", label).groups()
        block = full[tuple(slice(*map(int, r.split(":"))) for r in ranges.split(","))]
        for rank in ranks_of(layout):
            has = torch.isin(block, held(layout, rank))
            assert has.all() if str(rank) in owners.split(", ") else not has.any()
        covered += block.flatten().tolist()
    assert sorted(covered) == full.flatten().tolist()


def test_the_gallerys_owners_are_those_of_take():
    combinations = list(gallery.combinations(4))
    assert len(combinations) == 64
    for combination in combinations:
        layout = Layout(*combination)
        text = picture(layout)
        check_labels(layout, cells(text))
        drawn = [" ".join(t.get_text().split()) for t in anyshard.plot(layout).axes[0].texts]
        check_labels(layout, [label for label in drawn if label.startswith("rank")])
        assert ("Partial:" in text) == any(isinstance(p, Partial) for p in layout.placements)
        assert ("empty:" in text) == any(0 in layout.local_shape(r) for r in ranks_of(layout))


def test_the_gallery_draws_the_same_blocks_from_real_dtensors():
    def blocks():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            gallery.main()
        return re.findall("^[│+|].*", output.getvalue(), re.MULTILINE)

    def as_under_torchrun(rank):
        os.environ["RANK"] = str(rank)
        dist.init_process_group = lambda _: None  # these ranks have joined one already
        return blocks()

    drawn = blocks()
    assert drawn and jobs.run(as_under_torchrun, 4) == [drawn, [], [], []]


def test_a_vector_is_a_column_in_proportion_and_ascii_will_do():
    assert picture(Layout((6,), (3,), [Shard(0, (4, 0, 2))]), "ascii") == (
        "shape (6,) on a mesh of (3,)\n"
        "Shard(0, (4, 0, 2))\n"
        "+-------------------+\n"
        "|                   |\n"
        "|       rank 0      |\n"
        "|       [0:4]       |\n"
        "|                   |\n"
        "|                   |\n"
        "+-------------------+\n"
        "|       rank 2      |\n"
        "|       [4:6]       |\n"
        "+-------------------+\n"
        "empty: rank 1\n"
    )


@pytest.mark.parametrize(
    ("layout", "says"),
    [
        (Layout((), (2,), [Replicate()]), "ranks 0, 1"),
        (Layout((0, 3), (2,), [Shard(1)]), "empty: ranks 0, 1"),
        (Layout((4, 5, 6, 7), (2,), [Shard(1)]), "all of dim 0, 2"),
        (Layout((4, 4, 4), (2, 2, 2), [Shard(0), Shard(1), Shard(2)]), "dim 2 at 2:4"),
        (Layout((2**20, 2**20), (4096,), [Shard(1)]), "rank 4095"),
        (Layout((2**20, 2**20), (4096,), [Shard(1)]).view(-1), "1048576 times"),
        (Layout((2, 2**60), (300,), [Shard(1)]), "rank 299"),
        (Layout((8, 8), (128, 4), [Replicate(), Shard(1)]), "(128"),
        (Layout((64,) * 5, (4,) * 5, [Shard(d) for d in range(5)]), "not drawn"),
    ],
)
def test_anything_fits_80_columns(layout, says):
    lines = picture(layout).splitlines()
    assert says in "\n".join(lines)
    assert max(map(len, lines)) <= 80 and len(lines) < 200
    anyshard.plot(layout).savefig(io.BytesIO(), format="svg")


@settings(max_examples=150)
@given(layouts())
def test_any_layout_is_drawn(layout):
    text = picture(layout)
    assert max(map(len, text.splitlines())) <= 80
    if len(layout.shape) <= 2 and "..." not in text and len(ranks_of(layout)) <= 8:
        check_labels(layout, cells(text))


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_one_colour_an_owner_and_none_where_it_is_not_wanted(monkeypatch):
    layout = Layout((12,), (3,), [Shard(0, repeat=2)])
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLORTERM", "truecolor")
    anyshard.visualize(layout, file=(screen := Terminal()))
    pairs = set(re.findall(r"48;2;([\d;]+)m +(rank \d)", screen.getvalue()))
    assert len(pairs) == len(dict(pairs)) == 3
    assert len({patch.get_facecolor() for patch in anyshard.plot(layout).axes[0].patches}) == 3
    assert len(set(re.findall("background-color: (#......)", layout._repr_html_()))) == 3
    assert "\x1b" not in picture(layout)
    monkeypatch.setenv("NO_COLOR", "1")
    anyshard.visualize(layout, file=(screen := Terminal()))
    assert "48;" not in screen.getvalue()


def test_a_dtensor_is_drawn_on_its_meshs_first_rank_alone_with_names_escaped():
    def body(rank):
        mesh = dist.DeviceMesh("cpu", [1, 2], mesh_dim_names=("[red]$\\x$<b>\x1b[2J",))
        if rank == 0:
            return picture(Layout((2,), (2,), [Shard(0)]))
        x = DTensor.from_local(torch.ones(4), mesh, [theirs._StridedShard(0, split_factor=2)])
        if rank == 1:  # rank 2 takes no part in these, so they cannot communicate
            anyshard.plot(x).savefig(io.BytesIO(), format="png")
            assert "&lt;b&gt;" in anyshard._pictures.to_html(x)
        return picture(x)

    of_layout, first, other = jobs.run(body, 3)
    assert "rank 1" in of_layout and other == ""
    assert list(cells(first)) == ["rank 1 [0:2]", "rank 2 [2:4]", "rank 1 [4:6]", "rank 2 [6:8]"]
    assert "[red]" in first and "\x1b" not in first


@pytest.fixture
def show(monkeypatch, capsys):
    def run(shape, mesh, placements, *more):
        options = ["--shape", shape, "--mesh", mesh, "--placements", placements, *map(str, more)]
        monkeypatch.setattr(sys, "argv", ["anyshard", "show", *options])
        try:
            cli.main()
        except SystemExit as stop:
            return stop.code, "".join(capsys.readouterr())
        return 0, capsys.readouterr().out

    return run


def test_show_draws_before_and_after(show):
    status, text = show("8,6", "2,2", "Shard(0), Shard(1, (4, 2))", "--view", "-1,6,1")
    assert status == 0 and text.count("shape (8, 6") == 2 and "(8, 6, 1)" in text


def test_show_marks_the_boundary_that_forbids_a_view(show):
    status, text = show("4,768", "5", "Shard(1)", "--view", "4,12,64")
    assert status == 1 and re.search(r"0:154\] *!", text) and "unit=64" in text


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.png", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.txt", b"shape"), ("a.html", b"<meta")],
)
def test_show_writes_a_file(show, tmp_path, name, start):
    assert show("12", "2", "Shard(0)", "--view", "3,4", "--output", tmp_path / name) == (1, "")
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("8", "2", "open('{made}', 'w')"), "each must be"),
        (("8", "2", "Shard(open('{made}', 'w'))"), "plain numbers"),
        (("8", "2", "Shard(0"), "cannot read"),
        (("8", "2", "Shard(0, size=3)"), "unexpected keyword"),
        (("8", "2", "Shard(0, (1, 2))"), "cover 3 indices"),
        (("8", "2", "Shard(3)"), "needs a dim 3"),
        (("8.5", "2", "Shard(0)"), "not a list of lengths"),
        (("8", "2", "Shard(0)", "--view", "7"), "invalid for input of size 8"),
        (("8", "2", "Shard(0)", "--output", "{made}/a.txt"), "No such file"),
    ],
)
def test_show_explains_bad_input_and_runs_none_of_it(show, tmp_path, arguments, message):
    status, text = show(*(word.format(made=tmp_path / "made") for word in arguments))
    assert status == 2 and message in text
    assert not list(tmp_path.iterdir())


def test_a_plain_tensor_has_no_picture():
    with pytest.raises(TypeError, match="not Tensor"):
        anyshard.visualize(torch.ones(2))
