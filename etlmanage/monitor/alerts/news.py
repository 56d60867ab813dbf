"""What to tell of the changes of a job's work items: each cause's beginning once, and its end."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from etlmanage.model.frozen import frozen
from etlmanage.monitor.alerts.causes import Cause, Causes
from etlmanage.monitor.alerts.changes import Alerted, AlertedProblem, Change
from etlmanage.monitor.problems import Problem
from etlmanage.monitor.reports import Row


@frozen
class News:
    """The part of a work item's change that no alert of another work item tells."""

    status: Row
    new: list[Problem]
    over: list[AlertedProblem]
    alerted: Alerted
    """What is to be on record for the work item."""


class _OpenCauses:
    """The causes that alerts have named, and the work items that have each."""

    def __init__(self, causes: Causes) -> None:
        self._causes = causes
        self._senders: dict[Cause, dict[int, int]] = {}
        """By cause and work item, the work item whose alert has named it."""

    def add(self, job_id: int, problems: Iterable[tuple[str, AlertedProblem]]) -> None:
        for topic, problem in problems:
            cause = self._causes.of(topic, problem.text)
            self._senders.setdefault(cause, {})[job_id] = problem.sent_by or job_id

    def sender_for_other(self, job_id: int, topic: str, problem: AlertedProblem) -> int | None:
        """If another work item has this problem's cause, the one whose alert has named it."""
        cause = self._causes.of(topic, problem.text)
        for known, senders in self._senders.items():
            if known.is_same(cause):
                for holder, sender in senders.items():
                    if holder != job_id:
                        return sender
        return None


def news_of(changes: list[Change], before: Mapping[int, Alerted], causes: Causes) -> list[News]:
    """The news of each change. `before` has what is on record for every work item of the job."""
    named = _OpenCauses(causes)
    ended = {(change.job_id, topic) for change in changes for topic in change.over}
    for job_id, alerted in before.items():
        named.add(job_id, [pair for pair in alerted.items() if (job_id, pair[0]) not in ended])
    after = dict(before)
    for change in changes:
        after[change.job_id] = _with_senders(change, named)

    # A cause whose end is told is added too, so that no other work item tells it again.
    still_open = _OpenCauses(causes)
    for job_id, alerted in after.items():
        still_open.add(job_id, alerted.items())
    news = []
    for change in changes:
        alerted = after[change.job_id]
        over = [
            (topic, problem)
            for topic, problem in change.over.items()
            if still_open.sender_for_other(change.job_id, topic, problem) is None
        ]
        still_open.add(change.job_id, over)
        news.append(
            News(
                status=change.status,
                new=[new for topic, new in change.new.items() if alerted[topic].sent_by is None],
                over=[problem for _, problem in over],
                alerted=alerted,
            )
        )
    return news


def _with_senders(change: Change, named: _OpenCauses) -> Alerted:
    """A work item's problems, with `sent_by` set on each new one whose cause is named already."""
    alerted = dict(change.alerted)
    for topic in change.new:
        sender = named.sender_for_other(change.job_id, topic, alerted[topic])
        alerted[topic] = alerted[topic]._replace(sent_by=sender)
    named.add(change.job_id, [(topic, alerted[topic]) for topic in change.new])
    return alerted
