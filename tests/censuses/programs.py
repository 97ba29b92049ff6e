"""Random programs: a few tensors in any layouts, and 3 to 10 lines of Python that use them.

Each line is tried on plain tensors while the program is drawn, so torch accepts all of it. Some
programs have a bad habit: the ranks differ in an operand, a number or a gradient.
"""

import math
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from anyshard import Partial, Replicate, Shard, ShardedTensor
from spellings import SPELLINGS

MESHES = [(1,), (2,), (2,), (3,), (3,), (2, 2), (2, 2)]
HALVES = torch.float16, torch.bfloat16


class Input(NamedTuple):
    shape: tuple[int, ...]
    placements: list | None  # None leaves it a plain tensor
    requires_grad: bool


class Program(NamedTuple):
    mesh: tuple[int, ...]
    dtype: torch.dtype
    inputs: list[Input]  # v0, v1, ...
    lines: list[str]
    spellings: list[str]  # of each line's arguments
    habit: str | None  # what the ranks differ in

    def __repr__(self):
        inputs = [f"# v{i}: {each}" for i, each in enumerate(self.inputs)]
        lines = map("{}  # by {}".format, self.lines, self.spellings)
        return "\n".join([f"# mesh {self.mesh}, {self.dtype}, own {self.habit}", *inputs, *lines])


def values(shape, seed):
    """Small whole numbers: their sums are exact in any order, and they have ties and zeros."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed)).double()


def is_expanded(x):
    """Torch refuses most writes to such a tensor, and deprecates the rest."""
    return any(n > 1 and stride == 0 for n, stride in zip(x.shape, x.stride(), strict=True))


def moved(x, placements):
    """`redistribute` gives its input or a copy, by layout. The clone makes that the same for all."""
    return (x.redistribute(placements) if isinstance(x, ShardedTensor) else x).clone()


def names():
    """What a program's lines may use besides its variables."""
    kinds = {kind.__name__: kind for kind in (Shard, Replicate, Partial)}
    return {
        "torch": torch,
        "F": F,
        "moved": moved,
        "spread": lambda x, _: x,
        "here": lambda x: x,
        "own": lambda _, value, limit=None: value,
        "values": values,
        "inf": math.inf,
        **kinds,
    }


class _Writer:
    """Draws lines. Each method whose name starts with a kind of line gives one such line's text."""

    def __init__(self, rng, mesh, dtype):
        self.rng, self.mesh, self.half = rng, mesh, dtype in HALVES
        self.inputs, self.lines, self.variables = [], [], {}
        # Once a result is rounded, ranks may break its ties otherwise than torch does.
        self.exact = True

    def pick(self, *options):
        return self.rng.choice(options)

    def number(self, least, most):
        return self.rng.randint(least, max(least, most))

    def placements(self, shape):
        return [self.placement(shape, ranks) for ranks in self.mesh]

    def placement(self, shape, ranks):
        kind = self.pick("even", "ragged", "ragged", "alone", "repeated", "runs", "whole", "terms")
        if kind == "whole":
            return Replicate()
        if kind == "terms" or not shape:
            return Partial(self.pick("sum", "sum", "sum", "avg"))
        dim = self.number(0, len(shape) - 1)
        length = shape[dim]
        if kind == "even":
            return Shard(dim)
        if kind == "alone":
            owner = self.number(0, ranks - 1)
            return Shard(dim, [length * (rank == owner) for rank in range(ranks)])
        if kind == "repeated":
            return Shard(dim, repeat=self.pick(*[r for r in (2, 3) if length % r == 0] or [1]))
        ends = sorted(self.number(0, length) for _ in range(ranks * (1 + (kind == "runs")) - 1))
        return Shard(dim, [b - a for a, b in zip([0, *ends], [*ends, length], strict=True)])

    def new_input(self, shape):
        plain = self.inputs and self.pick(False, False, False, True)
        placements = None if plain else self.placements(shape)
        self.inputs.append(Input(tuple(shape), placements, self.pick(True, True, False)))
        return f"v{len(self.inputs) - 1}"

    def replay(self, lines):
        """The variables after `lines`, on plain tensors."""
        scope = names()
        for i, (shape, _, requires_grad) in enumerate(self.inputs):
            scope[f"v{i}"] = values(shape, i).requires_grad_(requires_grad).clone()
        for line in lines:
            exec(line, scope)
        return {name: x for name, x in scope.items() if isinstance(x, torch.Tensor)}

    def add_line(self, habit=None):
        exact, inputs = self.exact, len(self.inputs)
        # Recent variables come first, so that lines form chains.
        self.x = list(self.variables)[-1 - min(self.number(0, 3), len(self.variables) - 1)]
        self.shape = tuple(self.variables[self.x].shape)
        kind = self.pick("view", "write", "view", "compute", "write", "compute", "reduce")
        kind = self.pick("compute", "write") if habit else kind
        if kind == "write" and is_expanded(self.variables[self.x]):
            return
        prefix = f"own_{habit}_{kind}" if habit else f"{kind}_"
        try:
            text = getattr(self, self.pick(*[m for m in dir(self) if m.startswith(prefix)]))()
            # A rule's result is contiguous, and torch's follows its operands' strides.
            text = f"({text}).contiguous()" if kind in ("compute", "reduce") else text
            line = text if kind == "write" else f"w{len(self.lines)} = {text}"
            variables = self.replay([*self.lines, line])
            most = 48 if self.half else 1e4
            fits = all(x.numel() <= 8**3 and (x.abs() <= most).all() for x in variables.values())
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            fits = False
        if fits:
            self.lines.append(line)
            self.variables = variables
            # Ranks whose masks differ get other shapes, and then no longer run one program.
            self.exact = self.exact and not habit
        else:
            self.exact = exact
            del self.inputs[inputs:]

    def needs_exact_values(self):
        if not self.exact:
            raise ValueError

    def rounds(self):
        if self.half:  # errors that grow from line to line would need a tolerance that hides faults
            self.needs_exact_values()
        self.exact = False

    def dim(self):
        return self.number(-len(self.shape), len(self.shape) - 1)

    def dims(self):
        dims = tuple(d for d in range(len(self.shape)) if self.pick(True, False))
        return f"{dims or self.dim()}, keepdim={self.pick(False, True)}"

    def operand(self, shape, fits=torch.Size.__eq__):
        """An earlier variable of this shape, or a new input."""
        found = [name for name, x in self.variables.items() if fits(x.shape, torch.Size(shape))]
        if found and self.pick(True, True, False):
            return self.pick(*found)
        return self.new_input(shape)

    def broadcastable(self, shape):
        shape = [self.pick(n, n, n, 1) for n in shape[self.pick(0, 0, 1, 3) :]]
        return self.operand(shape, lambda own, wanted: own in (wanted, ()))

    def index(self):
        items = []
        for n in self.shape[: self.number(1, len(self.shape))]:
            start, stop = self.pick("", self.number(-n, n)), self.pick("", self.number(-n, n + 1))
            steps = f"{start}:{stop}:{self.number(2, 4)}"
            items.append(
                self.pick(steps, f"{start}:{stop}", ":", str(self.number(-n, n - 1)), steps)
            )
            items += ["None"] * (self.number(0, 9) == 9)
        return ", ".join(items) or "..."

    def indices(self, shape, limit, ignored=False):
        count = math.prod(shape)
        listed = (
            [self.pick(*range(limit), *[-100] * ignored) for _ in range(count)] if limit else []
        )
        tensor = f"here(torch.tensor({listed}).long().view({list(shape)}))"
        return tensor if self.pick(True, False) else f"spread({tensor}, {self.index_places(shape)})"

    def index_places(self, shape):
        return [p if isinstance(p, Shard) else Replicate() for p in self.placements(shape)]

    def factors(self, rest):
        shape = []
        for _ in range(self.number(0, 2)):
            shape.append(self.pick(*[n for n in range(1, 13) if rest % n == 0]))
            rest //= shape[-1]
        shape.insert(self.number(0, len(shape)), rest)
        return shape

    def view_index(self):
        return f"{self.x}[{self.index()}]"

    view_index_again = view_index_once_more = view_index

    def view_reshape(self):
        how = self.pick("reshape", "reshape", "reshape", "view")
        return f"{self.x}.{how}({self.factors(math.prod(self.shape))})"

    def view_axes(self):
        d, e = self.dim(), self.dim()
        calls = f"transpose({d}, {e})", f"movedim({d}, {e})", f"unsqueeze({d})", f"squeeze({d})"
        return f"{self.x}.{self.pick(*calls, 'flatten()', 'squeeze()')}"

    def view_expand(self):
        shape = [self.pick(3, 2, 1) if n == 1 else n for n in self.shape]
        return f"{self.x}.expand({self.pick([], [2]) + shape})"

    def view_part(self):
        d = self.dim()
        start = self.number(0, self.shape[d])
        narrow = f"narrow({d}, {start}, {self.number(0, self.shape[d] - start)})"
        return f"{self.x}.{self.pick(narrow, f'select({d}, {start - 1})')}"

    def view_same(self):
        return f"{self.x}.{self.pick('contiguous()', 'detach()', 'contiguous()', 'data')}"

    def source(self, target):
        """What to write. Torch leaves the result undefined where that overlaps its target."""
        variables = self.replay(self.lines)  # with any input that the target has just drawn
        written = eval(target, variables | names())
        name = self.broadcastable(written.shape)
        known = variables.get(name)
        overlaps = known is not None and known.untyped_storage() is written.untyped_storage()
        return f"{name}.clone()" if overlaps and not known.is_set_to(written) else name

    def write_assign(self):
        target = f"{self.x}[{self.index()}]"
        return f"{target} = {self.pick(self.source, self.source, lambda _: -1)(target)}"

    def write_augmented(self):
        target = self.pick(self.x, f"{self.x}[{self.index()}]")
        return (
            f"{target} {self.pick('+=', '*=', '-=')} {self.pick(self.source, lambda _: 2)(target)}"
        )

    write_augmented_again = write_augmented

    def write_method(self):
        calls = "mul_(2)", "neg_()", "zero_()", "fill_(3)", "copy_({})", "add_({}, alpha=2)"
        call = self.pick(*calls)
        return f"{self.x}.{call.format(self.source(self.x)) if '{' in call else call}"

    def write_by_mask(self):
        self.needs_exact_values()
        return f"{self.x}[{self.operand(self.shape)} > 0] = 2"

    def compute_unary(self):
        forms = "-{}", "{} * 2", "{} / 2", "{} + 1", "{}.square()", "{}.clone()"
        form = self.pick(
            *forms, "{}.sin()", "{}.tanh()", "{}.relu()", "{0}.float().to({0}.dtype).clone()"
        )
        if "sin" in form or "tanh" in form:
            self.rounds()
        if "relu" in form or "float" in form:
            self.needs_exact_values()
        return form.format(self.x)

    def compute_binary(self):
        y = self.broadcastable(self.shape)
        pair = self.pick((self.x, y), (y, self.x))
        form = self.pick("{} + {}", "{} * {}", "{} - {}", "torch.where({0} > 0, {0}, {1})")
        if "where" in form:
            self.needs_exact_values()
        return form.format(*pair)

    compute_binary_again = compute_binary

    def compute_redistribute(self):
        return f"moved({self.x}, {self.placements(self.shape)})"

    def compute_join(self):
        y = self.operand(self.shape)
        return f"torch.{self.pick('cat', 'stack')}([{self.x}, {y}], {self.dim()})"

    def compute_product(self):
        inner, outer = self.shape[-1], self.pick(2, 3, 1, 4, 0)
        kind = self.pick("matrix", "vector", "linear")
        if kind == "linear":
            return f"F.linear({self.x}, {self.operand((outer, inner))}, {self.operand((outer,))})"
        return f"{self.x} @ {self.operand((inner, outer) if kind == 'matrix' else (inner,))}"

    def compute_lookup(self):
        d, count = self.dim(), self.pick(2, 3, 1, 5, 0)
        kind = self.pick("gather", "index_select", "embedding", "brackets", "scatter_add")
        if kind == "embedding":
            # Torch's own has no second derivative for an empty index.
            return f"F.embedding({self.indices((2, count or 1), self.shape[0])}, {self.x})"
        if kind == "brackets":
            return f"{self.x}[{self.indices((count, 2), self.shape[0])}]"
        if kind == "index_select":
            return f"{self.x}.index_select({d}, {self.indices((count,), self.shape[d])})"
        shape = list(self.shape)
        shape[d] = count
        source = f", {self.operand(shape)}" if kind == "scatter_add" else ""
        return f"{self.x}.{kind}({d}, {self.indices(shape, self.shape[d])}{source})"

    def compute_softmax(self):
        self.rounds()
        return f"{self.x}.{self.pick('softmax', 'log_softmax', 'logsumexp')}({self.dim()})"

    def compute_scan(self):
        name, d = (
            self.pick("cumsum", "cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"),
            self.dim(),
        )
        if name in ("cummax", "cummin"):
            self.needs_exact_values()
            return f"{self.x}.{name}({d}).{self.pick('values', f'indices.to({self.x}.dtype)')}"
        if name != "cumsum":
            self.rounds()
        return f"{self.x}.{name}({d})"

    def compute_by_position(self):
        d, k, times = self.dim(), self.number(-3, 3), [self.number(0, 2) for _ in self.shape]
        calls = f"flip({d})", f"roll({k}, {d})", f"roll({k})", f"repeat({times})", f"diff(dim={d})"
        calls += f"triu({k})", f"tril({k})", f"repeat_interleave({abs(k)}, {d})", f"diag_embed({k})"
        return f"{self.x}.{self.pick(*calls)}"

    def compute_pad(self):
        mode = self.pick("constant", "reflect", "replicate", "circular")
        # Where it wraps more than a crop has left, torch reads memory that it never filled.
        sides = [self.number(0 if mode == "circular" else -1, 2) for _ in range(self.pick(2, 4))]
        return f"F.pad({self.x}[None], {sides}, {mode!r})[0].clone()"

    def compute_along(self):
        """These need their dimension whole."""
        self.needs_exact_values()
        d = self.dim()
        if self.half or self.pick(True, True, False):
            return f"{self.x}.sort(dim={d}, stable=True).values"
        self.rounds()
        return f"torch.fft.fft({self.x}, dim={d}).real.clone()"

    def mask(self, shape):
        self.needs_exact_values()
        return f"{self.operand(shape)} > 0"

    def compute_ragged(self):
        d, kind = self.dim(), self.pick("mask", "mask", "nonzero", "repeats")
        if kind == "repeats":
            return f"{self.x}.repeat_interleave({self.indices((self.shape[d],), 3)}, {d})"
        if kind == "nonzero":
            return f"({self.mask(self.shape)}).nonzero().to({self.x}.dtype)"
        first = d % len(self.shape)
        mask = self.mask(self.shape[first : self.number(first + 1, len(self.shape))])
        return f"{self.x}[{':, ' * first}{mask}]"

    def distinct(self, limit, count):
        listed = self.rng.sample(range(limit), count)
        tensor = f"here(torch.tensor({listed}).long())"
        return (
            tensor if self.pick(True, False) else f"spread({tensor}, {self.index_places((count,))})"
        )

    def advanced_index(self):
        """No element is picked twice, since torch does not say which write to it would win."""
        d = self.number(0, len(self.shape) - 1)
        count, items = self.number(0, self.shape[d]), []
        for n in self.shape:
            items.append(self.pick(":", ":", "::2", "1:", "-1", self.indices((count,), n)))
        items[d] = self.distinct(self.shape[d], count)
        items.insert(self.number(0, len(items)), self.pick("...", "...", "None", "True"))
        return ", ".join(items)

    def compute_advanced(self):
        return f"{self.x}[{self.advanced_index()}]"

    def write_advanced(self):
        target = f"{self.x}[{self.advanced_index()}]"
        return f"{target} {self.pick('=', '=', '+=')} {self.source(target)}.clone()"

    def write_values_by_mask(self):
        target = f"{self.x}[{self.mask(self.shape[: self.number(1, len(self.shape))])}]"
        return f"{target} = {self.source(target)}.clone()"

    def by_index(self, suffix):
        d, kind = self.dim(), self.pick("index_add", "index_copy", "index_fill", "scatter_reduce")
        shape = list(self.shape)
        shape[d] = count = self.number(0, self.shape[d])
        index, source = self.indices((count,), self.shape[d]), f"{self.operand(shape)}.clone()"
        if kind == "index_copy":
            index = self.distinct(self.shape[d], count)
        if kind == "scatter_reduce":
            self.needs_exact_values()
            index = self.indices(shape, self.shape[d])
            source += f", {self.pick('sum', 'amax')!r}, include_self={self.pick(True, False)}"
        return f"{self.x}.{kind}{suffix}({d}, {index}, {3 if kind == 'index_fill' else source})"

    def compute_by_index(self):
        return self.by_index("")

    def write_by_index(self):
        return self.by_index("_")

    def write_nonlinear(self):
        self.needs_exact_values()
        return f"{self.x}.{self.pick('clamp_(-1, 2)', 'square_()', 'triu_()', f'cumsum_({self.dim()})')}"

    def view_diagonal(self):
        return f"{self.x}.diagonal({self.number(-2, 2)}, {self.dim()}, {self.dim()})"

    def reduce_product(self):
        self.rounds()
        return f"{self.x}.prod({self.dim()}, {self.pick(False, True)})"

    def reduce_sum(self):
        return f"{self.x}.sum({self.pick('', self.dims())})"

    reduce_sum_again = reduce_sum

    def reduce_rounded(self):
        self.rounds()
        kind = self.pick("mean", "var", "norm")
        if kind == "norm":
            return f"torch.linalg.vector_norm({self.x}, 2, {self.dims()})"
        return f"{self.x}.{kind}({self.dims()}{', correction=0' * (kind == 'var')})"

    def reduce_extreme(self):
        self.needs_exact_values()
        dims, d = self.dims(), self.dim()
        calls = f"amax({dims})", f"amin({dims})", f"max({d}).values", f"norm(1, {dims})"
        return (
            f"{self.x}.{self.pick(*calls, f'norm(inf, {dims})', f'argmax({d}).to({self.x}.dtype)')}"
        )

    def reduce_loss(self):
        self.rounds()
        reduction = f"reduction={self.pick('mean', 'sum', 'none')!r}"
        kind = self.pick("cross_entropy", "cross_entropy", "nll_loss", "soft", "mse_loss")
        if kind in ("soft", "mse_loss"):
            name = "cross_entropy" if kind == "soft" else kind
            return f"F.{name}({self.x}, {self.operand(self.shape)}, {reduction})"
        classes = self.shape[min(1, len(self.shape) - 1)]
        rows = self.shape[:1] + self.shape[2:] if len(self.shape) > 1 else ()
        smoothing = self.pick("", ", label_smoothing=0.25") if kind == "cross_entropy" else ""
        return f"F.{kind}({self.x}, {self.indices(rows, classes, True)}, {reduction}{smoothing})"

    def own(self, shape):
        """A plain operand of this shape. `own(x, value)` is what differs between the ranks."""
        return f"own({self.x}, here(values({tuple(shape)}, 7)).to({self.x}.dtype))"

    def own_operand_compute(self):
        x, own = self.x, self.own(self.shape[self.pick(0, 0, 1) :])
        return self.pick(
            f"{x} + {own}", f"{own} * {x}", f"torch.cat([{x}, {self.own(self.shape)}])"
        )

    def own_operand_compute_product(self):
        return f"F.linear({self.x}, {self.own((2, self.shape[-1]))})"

    def own_operand_compute_lookup(self):
        d = self.dim()
        index = f"own({self.x}, here(torch.tensor([0, -1]) % {self.shape[d]}), {self.shape[d]})"
        return f"{self.x}.index_select({d}, {index})"

    def own_mask(self):
        return f"own({self.x}, here(values({self.shape}, 7) > 0).long(), 2).bool()"

    def own_operand_compute_mask(self):
        return f"{self.x}.masked_fill({self.own_mask()}, 2)"

    def own_operand_write(self):
        target = f"{self.x}[{self.index()}]"
        own = self.own(eval(target, dict(self.variables)).shape)
        by_mask = f"{self.x}[{self.own_mask()}] = 2"
        return self.pick(
            f"{target} = {own}", f"{target} += {own}", f"{target}.copy_({own})", by_mask
        )

    def own_number_compute(self):
        form = self.pick("{} * {}", "{} + {}", "{0}.add({0}, alpha={1})", "{}.clamp(max={})")
        return form.format(self.x, f"own({self.x}, {self.pick(2, 1.5)})")

    def own_number_write(self):
        target = self.pick(f"{self.x}[...]", f"{self.x}[{self.index()}]")
        form = self.pick("{} *= {}", "{}.fill_({})", "{}.add_({})")
        return form.format(target, f"own({self.x}, {self.pick(2, 1.5)})")


@st.composite
def programs(draw, salt=None):
    # From one seed, since with a draw for each choice Hypothesis gives many nearly equal programs.
    rng = draw(st.randoms(use_true_random=True))
    # Hypothesis favours some seeds, whatever its own, and would repeat programs.
    if salt is not None:
        rng.seed(f"{salt} {rng.getrandbits(64)}")
    mesh, dtype = rng.choice(MESHES), rng.choice([torch.float64] * 4 + [torch.float32, *HALVES])
    writer = _Writer(rng, mesh, dtype)
    writer.new_input(
        rng.choices([0, 1, 2, 3, 4, 5, 6, 8], [1, 3, 4, 3, 5, 2, 5, 2], k=rng.randint(1, 3))
    )
    writer.variables = writer.replay([])
    wanted = rng.randint(3, 10)
    habit = rng.choice([None] * 12 + ["operand", "operand", "number", "gradient"])
    habit = habit if math.prod(mesh) > 1 else None
    place = rng.randrange(wanted) if habit in ("operand", "number") else None
    with warnings.catch_warnings(action="ignore"):
        while len(writer.lines) < wanted:
            writer.add_line(habit if len(writer.lines) == place else None)
    spellings = rng.choices(SPELLINGS, [4, 1, 1], k=wanted)
    return Program(mesh, dtype, writer.inputs, writer.lines, spellings, habit)
