"""When to stop compiling a function that keeps changing.

Dynamo gives up after a few compilations, and each rank would do so by itself. But a compiled rank
and an eager one make different exchanges. So a rank that is past the limit goes on compiling, and
its graph asks the others to stop with it.
"""

import weakref
from dataclasses import dataclass, field
from types import CodeType

from anyshard._torch import graphs


@dataclass
class _History:
    programs: set[int] = field(default_factory=set)  # their digests, which all ranks share
    is_past_limit: bool = False


_histories: dict[int, _History] = {}  # by the code's address: equal code may be compiled apart


def is_final(code: CodeType, is_wanted: bool) -> bool:
    """Dynamo has reached its limit for this code. Gives whether it may give up as it usually does."""
    if history := _histories.get(id(code)):
        history.is_past_limit = True
    elif is_wanted:  # it has no sharded graph, but what it calls may
        graphs.stop_compiling(code, also_within=False)
    return history is None and not is_wanted


def wants_to_stop(code: CodeType, is_first: bool, program: int, communicates: bool) -> bool:
    """Counts a new graph. One that never communicates cannot ask the other ranks, so it stops only
    for what they all see: a number of different programs."""
    if id(code) not in _histories:
        weakref.finalize(code, _histories.pop, id(code), None)
    if is_first or id(code) not in _histories:
        _histories[id(code)] = _History()
    history = _histories[id(code)]
    history.programs.add(program)
    return history.is_past_limit and (
        communicates or len(history.programs) > graphs.recompile_limit()
    )
