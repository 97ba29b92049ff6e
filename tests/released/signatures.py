"""Prints the public names and their signatures, one a line.

python tests/released/signatures.py > tests/released/signatures.txt
"""

import inspect

import anyshard

_DUNDERS = ("__eq__", "__hash__", "__enter__", "__exit__")


def public_objects():
    """Each with its dotted name below `anyshard`."""
    found = {name: getattr(anyshard, name) for name in anyshard.__all__}
    for module in [name for name, value in found.items() if inspect.ismodule(value)]:
        space = found.pop(module)
        found |= {f"{module}.{name}": getattr(space, name) for name in space.__all__}
    for owner, kind in list(found.items()):
        for name, member in vars(kind).items() if inspect.isclass(kind) else ():
            if not name.startswith("_") or name in _DUNDERS:
                found[f"{owner}.{name}"] = member
    return found


def signature_of(value):
    """Without annotations. An error is known by its bases, and an attribute by its name alone."""
    if inspect.isclass(value) and issubclass(value, BaseException):
        return f" is a {', '.join(base.__name__ for base in value.__mro__[1:-3])}"
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return ""
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


if __name__ == "__main__":
    for name, value in sorted(public_objects().items()):
        print(name + signature_of(value))
