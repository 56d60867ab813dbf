"""The events of ordinary life, for Hypothesis to put in order.

Run as a program, it plays them: the kills need a process without threads to fork from.
"""

import argparse
import logging

from hypothesis import HealthCheck, Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from etlmanage import ControlDb, ReplayRefused
from tests.support.life.advice import advised
from tests.support.life.model import UNASKED, Fault, Model, Request
from tests.support.life.scene import SETUPS, Row, Scene
from tests.support.processes import cli

STEPS = 8
"""So few that the `v` of every version fits in 63 bits."""
MOST_DAYS = 8
"""So few that each run recounts them all."""

# Faults need several changes in one window, so most places are among the oldest days and rows.
places = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 5, -1, -2])
kinds_of_change = st.sampled_from(
    [
        *["insert_late"] * 4,
        *["update"] * 3,
        *["move", "delete", "erase"] * 2,
        *("insert", "restore", "retention_in_the_source", "retention_in_the_warehouse"),
    ]
)
changes = st.lists(st.tuples(kinds_of_change, places, places), min_size=1, max_size=3)
points = st.integers(1, 16)
choices = st.integers(0, 5)


def by_age(rows):
    return sorted(rows, key=lambda row: (row.day, row.id, row.v))


def pick(rows, place):
    """A list with the row at that place, or without if there are none."""
    return [by_age(rows)[place % len(rows)]] if rows else []


class Life(RuleBasedStateMachine):
    """Each rule has changes of its own, since a run after none costs as much and shows little."""

    def __init__(self, setup, faults):
        super().__init__()
        self.scene, self.model = Scene(setup), Model(setup, faults)
        self.deleted = set()
        self.was_killed = set()
        """The jobs whose last run was."""

    def teardown(self):
        self.scene.close()

    @initialize(sizes=st.tuples(*[st.sampled_from([2, 3, 1, 4, 0])] * 3))
    def load_three_days(self, sizes):
        for day, size in enumerate(sizes):
            for _ in range(size):
                self._put(day)
        self.scene.today = len(sizes)
        self._run("copy")
        self._run("sums")

    @rule(changes=changes, is_next_day=st.booleans(), with_sums=st.booleans())
    def run(self, changes, is_next_day, with_sums):
        self._change(changes, is_next_day)
        self._run("copy")
        if with_sums:
            self._run("sums")

    @rule(changes=changes, is_next_day=st.booleans(), in_sums=st.booleans(), point=points)
    def kill(self, changes, is_next_day, in_sums, point):
        self._change(changes, is_next_day)
        job = "sums" if in_sums else "copy"
        if in_sums:
            self._run("copy")
        self.scene.kill(job, point)
        self.was_killed.add(job)
        self._judge_rows(job, UNASKED)

    @precondition(lambda self: ControlDb().findings())
    @rule(changes=st.just([]) | changes, problem=choices, advice=choices, point=st.none() | points)
    def follow_advice(self, changes, problem, advice, point):
        """The changes come after the run that gave the advice."""
        for job in sorted(self.was_killed):  # so that the model knows what the findings have seen
            self._run(job)
        open_kinds = kinds(ControlDb().findings())
        problems = [found for found in ControlDb().check() if found.kind in open_kinds]
        self._change(changes, is_next_day=False)
        if problems:
            self._follow(problems[problem % len(problems)], advice, point)
        self._run("sums")

    # What other programs do.

    def _change(self, changes, is_next_day):
        for kind, place, other_place in changes:
            self._make_change(kind, place, other_place)
        if is_next_day:
            self.scene.today = min(self.scene.today + 1, MOST_DAYS)

    def _make_change(self, kind, place, other_place):
        source, copy, today = self.model.source, self.model.copy, self.scene.today
        some = 1 + other_place % 3
        match kind:
            case "insert":
                self._put(today)
            case "insert_late":
                for _ in range(1 + other_place % 2):
                    self._put(place % today)
            case "update":
                for row in pick(source, place):
                    self._put(today, row.id)
            case "move":  # into its own day, this is an update that leaves the date as it is
                for row in pick(source, place):
                    self._put(other_place % today, row.id)
            case "delete":
                self._delete(pick(source, place))
            case "restore":
                for row in pick(self.deleted, place):
                    self.deleted.remove(row)
                    self._store(row)
            case "retention_in_the_source":
                self._delete(by_age(source)[:some])
            case "retention_in_the_warehouse":
                self._remove(by_age(copy)[:some])
            case "erase":
                self._remove(pick(copy, place))

    def _put(self, day, id=None):
        number = len(self.model.versions)
        row = Row(id or number + 1, day, 2**number)
        self.model.versions.append(row)
        self._store(row)

    def _store(self, row):
        note(f"#   the source gets {row}")
        self.scene.put_in_source(row)
        self.model.put_in_source(row)

    def _delete(self, rows):
        note(f"#   the source loses {rows}")
        for row in rows:
            self.scene.delete_in_source(row)
            self.model.source.remove(row)
            self.deleted.add(row)

    def _remove(self, rows):
        note(f"#   the copy loses {rows}")
        for row in rows:
            self.scene.delete_in_copy(row)
            self.model.delete_in_copy(row)

    # Runs.

    def _run(self, job, request=UNASKED):
        summed, follows_a_kill = self.model.summed, job in self.was_killed
        error = self.scene.run(job)
        for _ in request.days:
            if isinstance(error, ReplayRefused):  # the next run is not blocked
                note(f"#   {error}")
                error = self.scene.run(job)
        self.was_killed.discard(job)
        self._judge_rows(job, request)

        findings = ControlDb().findings(job)
        note(f"#   {job} until day {self.scene.today}: {error!r}, {kinds(findings)}")
        if error:
            causes = [kind for kind in kinds(findings) if self.model.has_cause(job, kind)]
            self.model.hold(causes, Fault.FALSE_ALARM, repr(error))
            if job == "sums":
                self.model.judge_stopped_sums(summed)
            return
        others = set(kinds(findings)) - {"late_rows"}
        self.model.hold_none(others, Fault.FALSE_ALARM, f"after {job} has succeeded")
        if job == "copy":
            self.model.judge_whole_copy(self.scene.today, self._late_days(findings))
            if not follows_a_kill:  # `delete_missing` spares what its own run has found finished
                self.model.judge_deletions()
        elif "copy" not in self.was_killed:
            self.model.judge_whole_sums()

    def _judge_rows(self, job, request):
        if job == "copy":
            self.model.judge_copy(self.scene.copied(), self.scene.loads(), request)
        else:
            self.model.judge_sums(self.scene.sums(), request)

    def _late_days(self, findings):
        return self._days(row["increment_id"] for row in findings if row["kind"] == "late_rows")

    def _days(self, increment_ids):
        wanted = set(increment_ids)
        windows = self.model.windows.items()
        return frozenset(day for day, window in windows if window.load.increment_id in wanted)

    # The operator.

    def _follow(self, problem, advice, point):
        note(f"#   {problem.text} {problem.move}")
        moves = advised(problem.move)
        assert moves, f"no command in: {problem.move}"
        words, conditions = moves[advice % len(moves)]
        note(f"#   etlmanage {' '.join(words)}")
        if words[0] == "accept":
            self._accept(words)
        else:
            self._ask(words, conditions, point)

    def _accept(self, words):
        job = words[1]
        before = ControlDb().findings(job)
        result = cli(*words)
        assert result.exit_code == 0, result.output
        left = ControlDb().findings(job)
        accepted = [row for row in before if row not in left]
        for day in self._late_days(accepted):
            self.model.count_from_what_was_seen(day)
        if job == "sums":
            self.model.sums_keep_old_output = True

    def _ask(self, words, conditions, point):
        command, job = words[:2]
        days = self._days_in(words)
        if not all(holds(self.model, days) for holds in conditions):
            note("#   is left, since its condition does not hold")
            return
        result = cli(*words, *(["--yes"] if command == "reset" else []))
        if result.exit_code:
            note(f"#   {result.output}")
            assert "--allow-shrink" in result.output, result.output
            return
        request = Request(days=days, may_shrink="--allow-shrink" in words)
        if point:
            self.scene.kill(job, point)
            self.was_killed.add(job)
        self._run(job, request)

    def _days_in(self, words):
        """The days that a command selects."""
        if "--increment" not in words:
            return frozenset(self.model.windows)
        named = {int(word) for word in words if word.isdigit()}
        if words[1] == "sums":
            taken = ControlDb().increments("sums")
            named = {row["upstream_id"] for row in taken if row["id"] in named}
        return self._days(named)


def kinds(findings):
    return sorted(row["kind"] for row in findings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setup", choices=SETUPS)
    parser.add_argument("--examples", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=Fault.__members__, help="look for no other fault")
    parser.add_argument("--shrink", action="store_true", help="cut a failing history down")
    given = parser.parse_args()
    faults = {Fault[given.only]} if given.only else set(Fault)
    logging.disable()
    run_state_machine_as_test(
        seed(given.seed)(lambda: Life(SETUPS[given.setup], faults)),
        settings=settings(
            max_examples=given.examples,
            stateful_step_count=STEPS,
            phases=[Phase.generate, Phase.shrink] if given.shrink else [Phase.generate],
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )


if __name__ == "__main__":
    main()
