"""Says that a long compilation is under way, so that a first start does not look like a hang."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_QUIET, _EVERY = 2.0, 15.0  # seconds


@contextlib.contextmanager
def shown(name: str, is_shown: bool) -> Iterator[None]:
    start, done, has_spoken = time.monotonic(), threading.Event(), threading.Event()

    def say(text: str) -> None:
        has_spoken.set()
        print(f"anyshard: {text}", file=sys.stderr, flush=True)

    def speak() -> None:
        if not done.wait(_QUIET):
            say(f"compiling {name}. The code is cached on disk, so the next start is quicker.")
        while not done.wait(_EVERY):
            say(f"still compiling after {time.monotonic() - start:.0f} s")

    if is_shown:
        threading.Thread(target=speak, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    if has_spoken.is_set():
        say(f"compiled in {time.monotonic() - start:.0f} s")
