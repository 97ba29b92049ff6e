"""Holds back the progress bars and the log of `transformers`."""

import contextlib
from collections.abc import Iterator

from transformers import logging


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if had_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
