"""Random specs through each target's real runner, on stand-ins: the check on the device, and then a load."""

import pytest
import yaml

import blockc
from tests.stand_ins.driver import NAME
from tests.support import needs_rtx, on_this_cpu
from tests.support.random_specs import random_spec

pytestmark = [pytest.mark.stand_in, pytest.mark.usefixtures("gpu")]

QUICK = (1, 2, 3, 5)
SEEDS = [pytest.param(seed, marks=[] if seed in QUICK else pytest.mark.slow) for seed in range(45)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("target", [pytest.param("tensorrt", marks=needs_rtx), "cuda"])
def test_the_runner_adds_nothing_to_the_graph(write_spec, target, seed, caplog):
    spec = write_spec(yaml.safe_dump(random_spec(seed)))
    dtype = ["fp32", "fp16", "bf16"][seed // 3 % 3]
    engine = blockc.load(blockc.compile(spec, target=target, dtype=dtype, fuse=seed % 7 != 0))
    assert NAME in engine.bundle.manifest.check.device
    if engine.bundle.manifest.decoding and min(map(engine.signature.limit, engine.signature.masks)) > 11:
        prompts = [[1, 0, 1], [1], [0, 1]]
        assert engine.generate(prompts, 6) == on_this_cpu(engine.bundle).generate(prompts, 6)
    assert "CUDA graphs are off" not in caplog.text
