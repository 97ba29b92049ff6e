"""Any `transformers` model on any number of ranks. It needs the `models` extra."""

try:
    import accelerate  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'{error}. anyshard.models needs the extra: pip install "anyshard[models]"'
    ) from None

from anyshard.models._loading import load
from anyshard.models._plans import plan_for
from anyshard.models._saving import save
from anyshard.models._sharding import shard
from anyshard.models._trainer import Trainer

__all__ = ["Trainer", "load", "plan_for", "save", "shard"]
