"""Running a task as a child instance, in whichever thread or process it has arrived."""

from __future__ import annotations

from typing import Any

from etlmanage import values
from etlmanage.identity import Identity
from etlmanage.increment.run import Run
from etlmanage.instance.live import Instance
from etlmanage.instance.start import Start
from etlmanage.job import arguments
from etlmanage.job.job import Job
from etlmanage.job.lifecycle import begin, end, resume_own
from etlmanage.records import IncrementRecord
from etlmanage.steps.children import is_finished
from etlmanage.steps.task import Outcome, Task
from etlmanage.store import ledger


def run_step(task: Task) -> Outcome:
    """The `Starter` that steps are handed."""
    of, within = task.heritage, task.within
    instance = Instance(of.control, of.parent, within.instance if within else None)
    run = Run(instance, of.output, of.family, within.atomic if within else None)
    run.control_guid = of.control_guid
    wanted = Start(
        name=task.name,
        shown_name=task.shown_name,
        work_item=of.work_item,
        declared=arguments.declaration(of.output, None),
        values=of.values,
        params_hash=of.params_hash,
        owner_id=of.family_id,
        scope_id=of.scope_id,
        concurrent=task.increment is not None,
    )
    params = arguments.Params(given=of.params, shown=None, identity=Identity(work=of.params_hash))
    step, _ = begin(run, wanted, params)
    try:
        step._work_on(instance.id, of.scope_id, resumed=True)
        result = task.load_increment(run) if task.increment else _step_result(step, task)
    except BaseException as error:
        end(step, error)
        raise
    end(step, None)
    return Outcome(result, run.has_source or run.steps_have_source)


def _step_result(step: Job, task: Task) -> Any:
    run = step._run

    def earlier() -> IncrementRecord | None:
        return run.instance.read(lambda db: ledger.own(db, task.name, task.heritage.scope_id))

    record = earlier()
    if not is_finished(record) and not resume_own(step, record):
        record = earlier()
    if record and is_finished(record):  # by a worker that died before it could tell
        step._is_increment = False
        return values.decode(record.progress.result)
    result = values.encode(task.function(step), f"The result of step {task.name}")
    if run.has_source or run.steps_have_source:
        step._is_increment = False
    else:
        step._result = result
    return values.decode(result)
