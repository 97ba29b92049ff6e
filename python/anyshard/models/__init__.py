"""Any `transformers` model on any number of ranks. It needs the `models` extra."""

try:
    import accelerate  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'{error}. anyshard.models needs the extra: pip install "anyshard[models]"'
    ) from None

from anyshard.models._files.loading import load
from anyshard.models._files.saving import save
from anyshard.models._planning.plans import plan_for
from anyshard.models._sharding import shard
from anyshard.models._training.trainer import Trainer

__all__ = ["Trainer", "load", "plan_for", "save", "shard"]
