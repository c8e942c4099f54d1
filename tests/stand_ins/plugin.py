"""With `pytest -p tests.stand_ins.plugin`, every test runs on a machine whose GPU is a stand-in."""

import re

import pytest

from tests.stand_ins import libraries

_LEFT_TO_THE_SLOW_SUITE = re.compile(
    r"bf16|fp32|rtx|\[.*experts|distilgpt2|int4_weights|is_replayed|minilm.*(cuda|inductor)"
)

# At import, because conftest.py imports PyTorch before any hook of this plugin runs.
WHY_UNAVAILABLE = libraries.why_unavailable()
if not WHY_UNAVAILABLE:
    libraries.load()


def pytest_sessionstart():
    if not WHY_UNAVAILABLE:
        from tests.stand_ins import machine

        machine.install()


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """The GPU tests run here too, unless they need a real device."""
    for item in items:
        if item.get_closest_marker("gpu") and not item.get_closest_marker("real_gpu"):
            item.add_marker("stand_in")
            if not item.get_closest_marker("essential") or _LEFT_TO_THE_SLOW_SUITE.search(item.name):
                item.add_marker("slow")


@pytest.fixture(autouse=True)
def torch_cuda(tmp_path, monkeypatch):
    """A test also fails if it has broken one of the device's rules, or leaked."""
    if WHY_UNAVAILABLE:
        pytest.skip(WHY_UNAVAILABLE)
    from tests.stand_ins.driver import DRIVER
    from tests.stand_ins.machine import stand_in_machine

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # no stand-in's timings among real ones
    with stand_in_machine() as cuda:
        yield cuda
    DRIVER.verify()
