"""The random programs of fuzz.py, each as one function under `anyshard.compile`. It is compiled on
other values than those that are checked: make fuzz ARGS="--compiled aot_eager"
"""

import collections
import contextlib
import re
import warnings

import torch

import anyshard
import fuzz
import programs
from compiling import Counting
from sharding import whole


def accepted_lines(group, program):
    """Those that run eagerly, and in which the ranks do not differ."""
    run, lost, lines = fuzz.Run(group, program), set(), []
    for line in program.lines:
        is_left_out = "own(" in line or lost.intersection(re.findall(r"\bw\d+", line))
        if is_left_out or run.step(line):
            lost.update(re.findall(r"^(w\d+) =", line))
        else:
            lines.append(line)
    return lines


def as_function(lines, names, inputs):
    """It gives all variables, by name."""
    made = re.findall(r"^(w\d+) =", "\n".join(lines), re.M)
    results = ", ".join(f"{name}={name}" for name in dict.fromkeys([*inputs, *made]))
    body = "".join(f"    {line}\n" for line in [*lines, f"return dict({results})"])
    names = {key: value for key, value in names.items() if key not in inputs}
    exec(f"def program({', '.join(inputs)}):\n{body}", names)
    return names["program"]


def check(run, lines, compiler):
    """`run.ours` gets the results of the compiled function, and `run.theirs` those of the lines."""
    inputs = [f"v{i}" for i in range(len(run.program.inputs))]
    function = compiler(as_function(lines, run.ours, inputs))
    with contextlib.suppress(RuntimeError, IndexError):  # a mask may pick too few of these values
        function(*(run.ours[name].clone().neg_() for name in inputs))
    run.ours |= function(*(run.ours[name] for name in inputs))
    for line in lines:
        run.step_in_torch(line)
    for name in run.variables():
        run.check(name, run.ours[name], run.theirs[name])
    results = [(whole(run.ours[name]), run.theirs[name]) for name in run.variables()]
    if results := [pair for pair in results if pair[1].requires_grad]:
        (ours, theirs), (our_leaves, their_leaves) = (
            zip(*x, strict=True) for x in (results, run.leaves)
        )
        try:
            expected = fuzz.gradients(theirs, their_leaves, False)
        except RuntimeError as error:  # a line overwrote what torch's own backward needs
            assert "modified by an inplace" in str(error), error
            expected = None
        if expected and all(g.isfinite().all() and g.abs().le(1e4).all() for g in expected):
            for i, pair in enumerate(
                zip(fuzz.gradients(ours, our_leaves, False), expected, strict=True)
            ):
                run.check(f"the derivative by leaf {i}", *pair)
            run.counts["derivatives"] += 1
    run.scale = 1.0
    for name in run.variables():
        if not programs.is_expanded(run.theirs[name]):
            run.step(f"{name}.detach().neg_()")
            for other in run.variables():
                run.check(f"{other} after a write to {name}", run.ours[other], run.theirs[other])


def fault_of_torch(group, program, lines, backend):
    """Torch's compiler has faults of its own on plain tensors, with writes to views above all. One
    that raises in backward would do so only on the ranks that hold something, so ask first."""
    inputs = [each._replace(placements=None) for each in program.inputs]
    run = fuzz.Run(group, program._replace(inputs=inputs))
    run.ours["spread"] = torch.compiler.disable(lambda x, _: x)  # `distribute` breaks the graph too
    torch.compiler.reset()
    try:
        check(run, lines, lambda function: torch.compile(function, backend=backend))
    except Exception as error:
        is_wrong = isinstance(error, AssertionError) and " are not " in str(error)
        return f"that torch's compiler {'gets wrong' if is_wrong else 'raises on'}"
    return None


def on_rank(group, program, backend):
    with warnings.catch_warnings(action="ignore"):
        lines = accepted_lines(group, program)
        if fault := fault_of_torch(group, program, lines, backend):
            return collections.Counter(["programs", fault])
        run, counted = fuzz.Run(group, program), Counting(backend)
        check(run, lines, lambda function: anyshard.compile(function, backend=counted))
    counts = {"programs": 1, "checked": 1, "lines": len(lines), "graphs": len(counted.graphs)}
    return run.counts + collections.Counter(counts)
