from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("cuda") else ["test_*.py"]  # NVIDIA has no bindings for macOS


@pytest.fixture
def gpu(request):
    """The stand-in driver."""
    if not request.config.pluginmanager.has_plugin("tests.stand_ins.plugin"):
        pytest.fail("this test needs `python -m pytest -p tests.stand_ins.plugin`", pytrace=False)
    from tests.stand_ins.driver import DRIVER

    return DRIVER
