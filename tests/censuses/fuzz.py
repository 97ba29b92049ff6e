"""Runs random programs on ranks beside plain torch. As a script, it does so on fresh seeds, and
also runs the random layers of layers.py.

make fuzz ARGS="--minutes 30"
"""

import argparse
import collections
import functools
import itertools
import math
import re
import secrets
import time
import warnings
import zlib

import hypothesis
import torch
from torch.testing import assert_close

import anyshard
import layers
import pool
import programs
from anyshard import _C, MismatchError, Partial, ShardedTensor, ViewError, comm
from anyshard._sharded.core import origins
from sharding import whole
from spellings import spelled

# What docs/guides/sharded.md says is refused. Any other error is a failure.
REFUSALS = {
    "a view that would move data": (ViewError, ""),
    "a write to a copy": (RuntimeError, "would not reach its base"),
}
MISMATCH = "the ranks differ"
TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


class Run:
    """One program on this rank, line by line on ShardedTensors and on plain float64 tensors."""

    def __init__(self, group, program):
        self.group, self.program, self.mesh = group, program, pool.mesh_of(group)
        self.ours = programs.names() | {"spread": self.spread, "here": pool.on_device}
        self.ours["own"], self.differs = self.own, False
        self.theirs = programs.names()
        self.leaves, self.counts, self.scale = [], collections.Counter(), 1.0
        for i, (shape, placements, requires_grad) in enumerate(program.inputs):
            theirs = programs.values(shape, i)
            ours = pool.on_device(theirs.to(program.dtype, copy=True))
            if placements is not None:
                ours = self.with_real_terms(self.spread(ours, placements))
            if requires_grad:
                self.leaves.append((ours.requires_grad_(), theirs.requires_grad_()))
            self.ours[f"v{i}"], self.theirs[f"v{i}"] = ours.clone(), theirs.clone()

    def spread(self, x, placements):
        return anyshard.distribute(x, self.mesh, placements, src_data_rank=None)

    def with_real_terms(self, x):
        for m, placement in enumerate(x.placements):
            if isinstance(placement, Partial):
                x.to_local().add_(1 if self.mesh.get_local_rank(m) else 1 - self.mesh.size(m))
        return x

    def own(self, x, value, limit=None):
        """Another value on the last rank. On a 2-D mesh each rank has its own, since a collective
        along one mesh dimension can raise only for the ranks that are in it."""
        rank, is_number = self.group.rank(), not isinstance(value, torch.Tensor)
        if not isinstance(x, ShardedTensor) or (is_number and not x._spec.is_cut):
            return value  # each rank may rightly get its own result
        if not is_number and (limit == 1 or not value.numel()):
            return value
        self.differs = True
        shift = rank if self.mesh.ndim > 1 else int(rank == self.group.size() - 1)
        if limit:
            return (value + shift.bit_count()) % limit
        return value + 2 * shift

    @property
    def has_void_results(self):
        """A device's verdict comes after the results that it is about, and only once."""
        return pool.device() != "cpu" and self.counts["errors for ranks that differ"] > 0

    def attempt(self, function, *args):
        """Gives the result. If the ranks differ, all may raise instead, and it then gives None."""
        try:
            result = function(*args)
        except MismatchError:
            if not self.differs:
                raise
            result = None
            self.counts["errors for ranks that differ"] += 1
        if self.differs:
            self.agree(result is None)
        return result

    def agree(self, outcome):
        digest = torch.tensor([zlib.crc32(repr(outcome).encode())])
        digests = comm.all_gather(digest, group=self.group)
        assert digests.eq(digest).all(), f"the ranks parted ways, this one with {outcome!r}"

    def step(self, line, spelling="position"):
        """Gives the reason, if the line is refused. It then does not run on plain tensors either."""
        refusal = None
        try:
            with spelled(spelling):
                exec(line, self.ours)
        except MismatchError:
            if not self.differs:
                raise
            refusal = MISMATCH
        except (RuntimeError, IndexError, ValueError) as error:
            fitting = (n for n, (kind, words) in REFUSALS.items() if is_like(error, kind, words))
            if (refusal := next(fitting, None) or self.refusal_by_torch(line)) is None:
                raise
        self.agree(refusal)
        if refusal is None:
            self.step_in_torch(line)
        return refusal

    def step_in_torch(self, line):
        # Torch takes a view for a leaf once its base has gained a history, until it is asked.
        for name in re.findall(r"^w\d+(?=\[|\.\w+_\()", line):
            _ = self.theirs[name].grad_fn
        # A write through `.data` would spoil torch's own gradients without its noticing.
        exec(line.replace(".data", ".detach()"), self.theirs)

    def refusal_by_torch(self, line):
        """After a refused write a mask may pick other elements, and a later line not fit them."""
        try:
            exec(line, dict(self.theirs))
        except (RuntimeError, IndexError, ValueError):
            return "a line that torch refuses too"
        return None

    def variables(self):
        return [name for name, x in self.theirs.items() if isinstance(x, torch.Tensor)]

    def check(self, what, ours, theirs):
        """Rounding errors follow the largest number so far, since sums cancel."""
        if self.has_void_results or (ours := self.attempt(whole, ours.detach())) is None:
            return
        ours = ours.cpu()
        assert ours.dtype == self.program.dtype, f"{what} is {ours.dtype}"
        self.scale = max(self.scale, theirs.detach().abs().max().item() if theirs.numel() else 0)
        atol = TOLERANCES[ours.dtype] * self.scale
        assert_close(ours.double(), theirs.detach(), rtol=0, atol=atol, msg=f"{what}: {{}}".format)

    def check_variables(self):
        for name in self.variables():
            self.check(name, self.ours[name], self.theirs[name])
            assert self.ours[name]._is_view() <= self.theirs[name]._is_view(), f"{name} is a view"

    def has_no_second_oracle(self):
        """Torch's second derivative of logcumsumexp is wrong for some inputs, such as [0, 2, 1, 2].
        That of a product divides by each factor, so it is noise where one is a rounding error."""
        text, sizes = str(self.program.lines), [self.theirs[x].abs() for x in self.variables()]
        has_noise = any(((x > 0) & (x < 1e-9)).any() for x in sizes)
        return "logcumsumexp" in text or ("prod" in text and has_noise)

    def check_derivatives(self):
        results = [(whole(self.ours[name]), self.theirs[name]) for name in self.variables()]
        for name, (ours, theirs) in zip(self.variables(), results, strict=True):
            assert ours.requires_grad == theirs.requires_grad, f"requires_grad of {name}"
        results = [pair for pair in results if pair[1].requires_grad]
        once = self.program.dtype in programs.HALVES or self.has_no_second_oracle()
        orders = ["first"] if once else ["first", "second"]
        for order in orders:
            if not results:
                return
            ours, theirs = zip(*results, strict=True)
            our_leaves, their_leaves = zip(*self.leaves, strict=True)
            try:
                expected = gradients(theirs, their_leaves, order == "first")
            except RuntimeError as error:  # a line overwrote what torch's own backward needs
                assert "modified by an inplace" in str(error), error
                return
            if not all(g.isfinite().all() and g.abs().le(1e4).all() for g in expected):
                return
            actual = gradients(ours, our_leaves, order == "first")
            self.agree([g.requires_grad for g in actual])
            for i, pair in enumerate(zip(actual, expected, strict=True)):
                self.check(f"the {order} derivative by leaf {i}", *pair)
            self.counts[f"{order} derivatives"] += 1
            results = [(whole(a), b) for a, b in zip(actual, expected, strict=True)]
            results = [pair for pair in results if pair[1].requires_grad]

    def check_own_gradient(self):
        """One result gets another gradient on some ranks. Each leaf's is right, or all raise."""
        names = [name for name in self.variables() if self.theirs[name].requires_grad]
        names = [name for name in names if isinstance(self.ours[name], ShardedTensor)]
        if not names:
            return
        ours, theirs = self.ours[names[-1]], self.theirs[names[-1]]
        our_leaves, their_leaves = zip(*self.leaves, strict=True)
        grad = functools.partial(torch.autograd.grad, materialize_grads=True, retain_graph=True)
        seed = programs.values(theirs.shape, 100)
        try:
            expected = grad(theirs, their_leaves, seed)
        except RuntimeError as error:
            assert "modified by an inplace" in str(error), error
            return
        if not all(g.isfinite().all() and g.abs().le(1e4).all() for g in expected):
            return
        seed = self.own(ours, pool.on_device(seed.to(ours.dtype)))
        if not origins.of(ours).spanned:
            # Nothing in it was cut, so a rank may be alone, and a plain leaf gets what torch gives.
            alone = grad(theirs, their_leaves, seed.cpu().double())
            is_plain = [not isinstance(x, ShardedTensor) for x in our_leaves]
            expected = [(expected, alone)[plain][i] for i, plain in enumerate(is_plain)]
        actual = self.attempt(grad, whole(ours) if len(names) % 2 else ours, our_leaves, seed)
        for i, pair in enumerate(zip(actual or (), expected, strict=False)):
            self.check(f"the derivative by leaf {i}", *pair)

    def check_aliasing(self):
        """Writes to each variable in turn. Exactly those that share its memory in torch follow."""
        self.scale = 1.0
        for name in self.variables():
            if not programs.is_expanded(self.theirs[name]):
                self.step(f"{name}.detach().neg_()")
                self.check_variables()


def is_like(error, kind, words):
    return isinstance(error, kind) and words in str(error)


def gradients(results, leaves, again):
    """Of a loss that weighs each element differently, and is not linear."""
    loss = 0
    for i, y in enumerate(results):
        weights = programs.values(y.shape, 100 + i).to(y.device) / 4
        loss = loss + (weights * y.double() * (1 + y.double() / 8 * again)).sum()
    if not loss.requires_grad:
        return [torch.zeros_like(x) for x in leaves]
    found = torch.autograd.grad(loss, leaves, create_graph=again, allow_unused=True)
    return [torch.zeros_like(x) if g is None else g for g, x in zip(found, leaves, strict=True)]


def on_rank(group, program):
    """Gives counts of what was checked and refused."""
    with warnings.catch_warnings(action="ignore"):
        run = Run(group, program)
        lost = set()
        for line, spelling in zip(program.lines, program.spellings, strict=True):
            made, used = re.findall(r"^(w\d+) =", line), re.findall(r"\bw\d+", line)
            if lost.intersection(used):
                lost.update(made)
                continue
            run.counts["lines"] += 1
            if (refusal := run.step(line, spelling)) == MISMATCH:
                run.counts["errors for ranks that differ"] += 1
                break
            if refusal:
                run.counts[f"refused: {refusal}"] += 1
                lost.update(made)
        run.check_variables()
        if program.habit == "gradient":
            run.check_own_gradient()
        elif not run.differs:
            run.check_derivatives()
            run.check_aliasing()
        run.attempt(_C.await_verdicts)  # none is left for the next program
    has_raised = run.counts.pop("errors for ranks that differ", 0) > 0
    outcome = f"own {program.habit}: {'raised' if has_raised else 'changed no value'}"
    return run.counts + collections.Counter({"programs": 1, outcome: run.differs})


def run_many(count, transport, seed=None, body=on_rank):
    """Without a seed, the programs are the same each time."""
    counts = collections.Counter()

    @hypothesis.settings(
        max_examples=count, derandomize=seed is None, deadline=None, database=None,
        phases=[hypothesis.Phase.generate], suppress_health_check=list(hypothesis.HealthCheck),
    )  # fmt: skip
    @hypothesis.given(programs.programs(seed))
    def check(program):
        counts.update(pool.run(body, math.prod(program.mesh), transport, program=program)[0])

    (check if seed is None else hypothesis.seed(seed)(check))()
    return counts


def main(compiled):
    parser = argparse.ArgumentParser(description="Runs random programs on fresh seeds.")
    parser.add_argument(
        "--minutes", type=float, help="stop after this long; 5 if no limit is given"
    )
    parser.add_argument("--programs", type=int, help="stop after this many")
    parser.add_argument("--seed", type=int, default=secrets.randbits(32), help="of the first batch")
    parser.add_argument("--no-layers", action="store_true", help="run only the programs")
    parser.add_argument("--transport", help="as in pool.py, such as gpu; by default three in turn")
    parser.add_argument(
        "--compiled", metavar="BACKEND", help="compile the programs, with this backend"
    )
    args = parser.parse_args()
    minutes = args.minutes or (math.inf if args.programs else 5)
    deadline, counts = time.monotonic() + 60 * minutes, collections.Counter()
    for seed in itertools.count(args.seed):
        if time.monotonic() > deadline or counts["programs"] >= (args.programs or math.inf):
            break
        transport = args.transport or {0: "c10d", 5: "backend"}.get(seed % 10, "shm")
        print(f"{counts['programs']} passed; next --seed {seed}, on {transport}", flush=True)
        if args.compiled:
            counts += run_many(
                40, transport, seed, functools.partial(compiled, backend=args.compiled)
            )
            continue
        counts += run_many(250, transport, seed)
        for kind in () if args.no_layers else layers.KINDS:
            found = layers.run_many(kind, 40, transport, seed)
            counts.update({f"{kind.__name__}, {verdict}": n for verdict, n in found.items()})
    for name, count in sorted(counts.items()):
        print(f"{count:8} {name}")


if __name__ == "__main__":
    import fuzz  # the ranks find its functions by this name
    import fuzz_compiled

    fuzz.main(fuzz_compiled.on_rank)
