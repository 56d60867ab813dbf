"""The plan that a script iterates over."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from datetime import date
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from etlmanage.api.handle import Handle
from etlmanage.api.increment import Increment, increment_for
from etlmanage.model.frozen import frozen

if TYPE_CHECKING:
    from etlmanage.runtime.handout import Handout  # noqa: F401 (it is named in quotes)

Held = TypeVar("Held", bound=Increment)


@frozen
class Pending:
    """An increment that is left to load. A new one has no `id` yet."""

    id: int | None = None
    is_replay: bool = False
    start: date | int | None = None
    end: date | int | None = None
    key: Any = None
    path: Any = None


class Plan(Handle["Handout"], Generic[Held]):
    """The increments that a source has left. `len` and `pending` change nothing; iterating does."""

    @property
    def pending(self) -> list[Pending]:
        describe = self._inner.source.describe
        return [
            Pending(id=increment.id, is_replay=increment.is_replay, **describe(increment.piece))
            for increment in self._inner.remaining()
        ]

    def __len__(self) -> int:
        return self._inner.count_remaining()

    def __bool__(self) -> bool:
        return next(self._inner.remaining(), None) is not None

    def __iter__(self) -> Iterator[Held]:
        """Raises UsageError if the next increment is asked for before the last was entered."""
        yield from map(increment_for, self._inner.attempts())

    async def __aiter__(self) -> AsyncIterator[Held]:
        for increment in self:
            yield increment

    def progress(self, description: str | None = None) -> Iterator[Held]:
        """Iterate with a progress bar on standard error."""
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
            task = bar.add_task(escape(description or self._inner.source.name), total=len(self))
            for number, increment in enumerate(self, 1):
                if number > (bar.tasks[0].total or 0):  # such as a window that has grown
                    bar.update(task, total=number)
                yield increment
                bar.advance(task)
