import pytest

from tests.support.mirrors import SERVERS


def on(*names):
    return pytest.mark.parametrize("on", names)


each = on(*SERVERS)
