"""Ends a text before the first of some words, also where one spans several tokens."""

from collections.abc import Sequence


def before_first(text: str, words: Sequence[str]) -> str:
    return text[: min((at for word in words if (at := text.find(word)) >= 0), default=len(text))]


class StopWords:
    def __init__(self, words: Sequence[str]) -> None:
        self._words, self.held, self.has_stopped = words, "", False

    def passed(self, more: str) -> str:
        """What can be sent now. An ending that may begin a word is held back."""
        text = self.held + more
        if len(cut := before_first(text, self._words)) < len(text):
            self.held, self.has_stopped = "", True
            return cut
        starts = range(max(len(text) - max(map(len, self._words), default=0), 0), len(text))
        may_begin = (at for at in starts if any(word.startswith(text[at:]) for word in self._words))
        end = next(may_begin, len(text))
        self.held = text[end:]
        return text[:end]
