"""The scenes of test_advice.py: one for each wording of the advice that `check` can give."""

from tests.checks.scenes import late_rows, mirrors, names, runs, sources, targets

SCENES = [
    *runs.scenes,
    *names.scenes,
    *sources.scenes,
    *late_rows.scenes,
    *targets.scenes,
    *mirrors.scenes,
]
