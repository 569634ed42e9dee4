import pytest

from tests.gpu import machine


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulator") and machine.is_real():
        pytest.skip("uses the simulated GPU's own controls, and so needs a CPU build of torch")
