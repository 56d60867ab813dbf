"""Random histories of a shop and its warehouse keep to the model in tests/support/life.

To cut a failing history down, run the machine as the test does, and add `--shrink`:

    python -m tests.support.life.machine plain --examples 300 --seed 0 --shrink
"""

import pytest

from tests.support import ROOT
from tests.support.life.model import Fault
from tests.support.life.scene import SETUPS

pytest_plugins = ["tests.support.release"]

MACHINE = ROOT / "tests" / "support" / "life" / "machine.py"
EXHAUSTIVE = [pytest.mark.exhaustive, pytest.mark.timeout(1200)]


@pytest.mark.parametrize("examples", [8, pytest.param(300, marks=EXHAUSTIVE)])
@pytest.mark.parametrize(
    "setup",
    [
        pytest.param(name, marks=() if name == "plain_deleting" else pytest.mark.matrix)
        for name in SETUPS
    ],
)
def test_no_run_and_no_advice_makes_it_worse(script, setup, examples):
    seed = list(SETUPS).index(setup)
    life = script.spawn(MACHINE, setup, "--examples", examples, "--seed", seed)
    assert life.wait(timeout=1200) == 0, life.output


@pytest.mark.parametrize(
    "fault",
    [
        Fault.LOST,
        pytest.param(Fault.DOUBLED, marks=EXHAUSTIVE),
        pytest.param(Fault.BROUGHT_BACK, marks=EXHAUSTIVE),
    ],
)
def test_the_model_catches_what_0_2_0_did(second_release, fault):
    life = second_release.spawn(MACHINE, "plain", "--examples", 300, "--only", fault.name)
    assert life.wait(timeout=1200) == 1
    assert f"AssertionError: {fault.value}" in life.stderr, life.output
