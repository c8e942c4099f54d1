"""The benchmark's own way of building and calling each GPU target, on stand-ins. Nothing is timed."""

import pytest
import torch

from benchmarks.gpu import contenders
from benchmarks.gpu.__main__ import error_of
from benchmarks.gpu.workloads import DECODER, ENCODER, UNGROUPED, config_of, save_model, workloads
from blockc.runtime.budget import allowance
from tests.support import needs_rtx

pytestmark = [pytest.mark.stand_in, pytest.mark.usefixtures("gpu")]


@pytest.mark.parametrize("model", [ENCODER, DECODER, pytest.param(UNGROUPED, marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", [pytest.param("tensorrt", marks=needs_rtx), "cuda", "inductor"])
@torch.no_grad()
def test_each_job_gives_transformers_result(tmp_path, target, model):
    source, loads = tmp_path / model, [each for each in workloads(small=True) if each.model == model]
    save_model(model, True, "cpu", source)
    engine = contenders.build_engine(target, model, source, "cuda", loads)
    peers = {
        name: contenders.load_peer(name, model, source, "cpu")
        for name in (contenders.ORACLE, contenders.EAGER)
    }
    for workload in loads:
        vocab = config_of(model, True).vocab_size
        truth, eager = (contenders.peer_job(*peer, workload, vocab).result() for peer in peers.items())
        job = contenders.blockc_job(engine, workload, vocab)
        job.prepare()
        assert len(job.call(0))
        found = job.result()
        assert error_of(found, truth) <= allowance(error_of(eager, truth))
