"""The errors and the warning that users get."""


class MismatchError(ValueError):
    """The ranks disagree on a call. Every rank raises it, and the group stays usable."""

    __module__ = "anyshard"


class PeerError(RuntimeError):
    """A rank died or missed the group's timeout. Later calls on the group fail at once."""

    __module__ = "anyshard"


class ViewError(RuntimeError):
    """No layout on this mesh describes the view without moving data."""

    __module__ = "anyshard"

    _boundary: tuple[int, int] | None = None  # the dim and index that forbid it


class OutOfRangeError(IndexError, RuntimeError):
    """An index or a dimension is out of range. Torch raises IndexError or RuntimeError for that,
    depending on the operation, so this is both."""


class NoRuleError(NotImplementedError):
    """An operation cannot run on these sharded operands."""

    __module__ = "anyshard"


class GatherWarning(UserWarning, NoRuleError):
    """An operation gathered a sharded operand, for lack of a better way."""

    __module__ = "anyshard"
