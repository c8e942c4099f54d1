import itertools
import os
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path

from blockc.backends import BACKENDS, Default

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

import pytest
import torch
import yaml

import blockc
from blockc import MachineError
from blockc.driver import compile as stages
from blockc.ir.passes import run_passes
from tests.support import TINY, TOKENS, merged
from tests.support.text_models import bert, chat_model


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="Where test_on_gpu.py runs its engines. Only `inductor` has the choice.",
    )
    parser.addoption("--target", default="cpu", help="The target of the tests that name none.")
    parser.addoption("--require-one", action="store_true", help="Exit with 3 if every test is skipped.")
    parser.addoption("--update-golden", action="store_true", help="Record the IR anew in tests/ir/golden.")


def pytest_sessionfinish(session):
    """A run of the GPU tests alone, in which none could run, is no success."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if (
        session.config.getoption("require_one")
        and reporter
        and session.exitstatus == 0
        and "passed" not in reporter.stats
    ):
        reporter.write_line("\nerror: no test could run on this machine", red=True)
        session.exitstatus = MachineError.exit_status


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    # Tests that name no target are about `cpu`, on any machine, unless --target names another.
    named = BACKENDS[request.config.getoption("target")]
    monkeypatch.setattr(
        stages, "best_backend", lambda spec, *_: Default(BACKENDS["cpu"] if named.lacks(spec) else named)
    )


@pytest.fixture
def write_spec(tmp_path):
    """Write the tiny spec with the given changes, or the given text."""
    numbers = itertools.count()

    def write(text=None, **changes):
        path = tmp_path / f"spec{next(numbers)}.yaml"
        path.write_text(yaml.safe_dump(merged(TINY, changes)) if text is None else text)
        return path

    return write


@pytest.fixture
def build(write_spec):
    """Compile and load the tiny spec with the given changes."""
    return lambda options=None, **changes: blockc.load(blockc.compile(write_spec(**changes), **options or {}))


@pytest.fixture(params=[{"target": "cpu"}, {"target": "onnx"}, {"fuse": False}], ids=["cpu", "onnx", "plain"])
def options(request):
    return request.param


@pytest.fixture(scope="session")
def token_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    (folder / "tokens.yaml").write_text(yaml.safe_dump(merged(TINY, TOKENS)))
    return blockc.compile(folder / "tokens.yaml", folder / "bundle", target="cpu")


@pytest.fixture
def plant(monkeypatch):
    """Plant a compiler fault in every target: a first pass that rewrites the nodes under one scope."""

    def plant(scope, rewrite):
        def fault(graph):
            nodes = {str(node.scope): node for node in graph.nodes}
            changed = (
                replace(n, op=rewrite(n, nodes)) if str(n.scope).startswith(scope) else n for n in graph.nodes
            )
            return replace(graph, nodes=tuple(changed))

        monkeypatch.setattr(stages, "run_passes", lambda graph, passes: run_passes(graph, (fault, *passes)))

    return plant


def _text_bundle(factory, make, name, **options):
    with chdir(factory.mktemp(name)):
        torch.manual_seed(0)
        make()
        return blockc.compile(
            blockc.import_model("model", f"{name}.yaml", **options), Path(name).absolute(), target="cpu"
        )


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return _text_bundle(tmp_path_factory, bert, "embedder", head="pooling")


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return _text_bundle(
        tmp_path_factory, partial(bert, "AutoModelForSequenceClassification", num_labels=1), "reranker"
    )


@pytest.fixture(scope="session")
def chatter(tmp_path_factory):
    return _text_bundle(tmp_path_factory, chat_model, "chatter")
