"""Which problems of a job's work items have one cause, so that one alert stands for them all."""

from __future__ import annotations

import re
from collections.abc import Iterable

from etlmanage.model.frozen import frozen

_WORD = re.compile(r"[^\W_]+")
# A problem has these words only where it stands for several increments or findings.
_HOW_MANY_MORE = re.compile(r" and [\d,]+ more\b| The like holds for [\d,]+ more\b.*")
# Work items with one cause may have different consumers.
_HELD_UP = re.compile(r" It holds up .*")


@frozen
class Cause:
    """A problem without its names and numbers."""

    kind: str
    words: tuple[str, ...]
    is_cut: bool
    """Whether its text was shortened. Where that cuts depends on the length of the names."""

    def is_same(self, other: Cause) -> bool:
        shorter, longer = (self, other) if len(self.words) <= len(other.words) else (other, self)
        if shorter.kind != longer.kind:
            return False
        if shorter.is_cut:
            return shorter.words == longer.words[: len(shorter.words)]
        return shorter.words == longer.words


class Causes:
    """Gives the causes of the problems of one job."""

    def __init__(self, work_items: Iterable[str | None]) -> None:
        # All names go from all texts, because one such as "at" or "in" is also a word in others.
        self._names = {word for item in work_items for word in _words(item or "")}

    def of(self, topic: str, text: str) -> Cause:
        text = _HELD_UP.sub("", text)
        words = _words(_HOW_MANY_MORE.sub("", text))
        is_cut = text.endswith("...")
        if is_cut:
            words = words[:-1]
        kept = [word for word in words if word not in self._names and word.isalpha()]
        # Each word once and in the singular: one failed increment and three have the same cause.
        distinct = dict.fromkeys(word.removesuffix("s") for word in kept)
        return Cause(
            kind=topic.partition(" ")[0],  # ids follow it
            words=tuple(distinct),
            is_cut=is_cut,
        )

    def are_same(self, topic: str, text: str, other_text: str) -> bool:
        return self.of(topic, text).is_same(self.of(topic, other_text))


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())
