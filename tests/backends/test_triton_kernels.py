"""blockc's own GPU kernels, in Triton's interpreter and through NVIDIA's assembler. No GPU runs them here."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from blockc.backends.cuda.sampler import scratch_shape
from blockc.backends.cuda.sampler_compiler import KERNELS, compile_sampler
from blockc.onnx.interpreter.quantized import block_matrix
from blockc.runtime.sampling import Draw

triton = pytest.importorskip("triton", reason="Triton is not installed")
from blockc.backends.cuda import sampling_kernels  # noqa: E402
from blockc.backends.inductor.aot import quantized_product  # noqa: E402
from tests.support.triton_interpreter import Interpreted, interpret  # noqa: E402


def chosen_by_the_kernels(logits, draws, tile=None):
    rows, vocab = logits.shape
    scratch, chosen = torch.full(scratch_shape(rows, vocab), -1), torch.full((rows,), -7)
    tensors = torch.from_numpy(logits), torch.tensor(draws, dtype=torch.float64), scratch, chosen
    for name, tiling in KERNELS.items():
        size = tile or tiling.tile
        grid = rows, -(-vocab // size) if tiling.splits_rows else 1
        interpret(getattr(sampling_kernels, name), grid, *tensors, vocab, size)
    return chosen.tolist()


def assert_choose_as_the_host_does(logits, draws, tile=None):
    expected = [draw.choose(row) for draw, row in zip(draws, logits, strict=True)]
    assert chosen_by_the_kernels(logits, draws, tile) == expected


@pytest.mark.parametrize("seed", range(4))
def test_random_draws_with_ties_and_without(seed):
    random = np.random.default_rng(seed)
    vocab = [1, 2, 40, 64][seed]
    logits = 3 * random.standard_normal((40, vocab), np.float32)
    logits[::2] = logits[::2].round()
    logits[::5, 1::3] = -np.inf
    options = [0, 0.7, 1e-9, 1e-320, 5, 1e30], [0, 0, 1, 5, 99, 2**31], [1, 0.9, 0.01, 1e-30, 1 - 2**-53]
    draws = [Draw(*(x[random.integers(len(x))] for x in options), random.random()) for _ in logits]
    assert_choose_as_the_host_does(logits, draws, tile=16)


@pytest.mark.parametrize("spread", [0.3, 4])
def test_a_real_vocabulary_with_a_large_nucleus_and_a_small_one(spread):
    logits = spread * np.random.default_rng(0).standard_normal((3, 128256), np.float32)
    draws = [Draw(1, 0, 1, 1 - 2**-30), Draw(0.9, 0, 0.95, 0.7), Draw(1.2, 5000, 0.99, 0.999)]
    assert_choose_as_the_host_does(logits, draws)


@pytest.mark.parametrize("draw", [Draw(), Draw(1, 2, 0.5, 0.5)])
def test_a_row_that_is_not_finite_gets_no_token(draw):
    logits = np.array([[0, np.inf], [0, np.nan], [-np.inf, -np.inf], [-np.inf, 1]], np.float32)
    assert chosen_by_the_kernels(logits, [draw] * 4) == [-1, -1, -1, 1]


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
def test_the_stored_sampler_assembles(architecture):
    ptxas = triton.knobs.nvidia.ptxas.path
    for kernel in compile_sampler().kernels:
        assert "/" not in kernel.ptx  # so no path of this machine
        assert kernel.shared_bytes <= 48 * 1024  # more would need the driver's leave
        Path("kernel.ptx").write_text(kernel.ptx)
        subprocess.run([ptxas, f"-arch={architecture}", "kernel.ptx"], check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "bits", "block", "programs"),
    [(1, 50, 48, 4, 16, 512), (33, 64, 384, 4, 32, 4), (5, 33, 640, 8, 128, 512), (2, 8, 320, 8, 64, 1)],
)
def test_the_quantised_product(monkeypatch, dtype, tokens, outputs, inputs, bits, block, programs):
    monkeypatch.setattr(quantized_product, "wrap_triton", Interpreted)
    monkeypatch.setattr(quantized_product, "_ENOUGH_PROGRAMS", programs)
    x, scales = torch.randn(tokens, inputs).to(dtype), torch.rand(outputs, inputs // block).to(dtype)
    qweight = torch.randint(256, (outputs, inputs // block, block * bits // 8), dtype=torch.uint8)
    expected = x.double() @ block_matrix(qweight, scales, None, bits).to(dtype).double().t()
    found = quantized_product.quantized_product(x, qweight, scales, bits).sum(0)
    assert (found - expected).abs().max() <= 1e-5 * expected.abs().max()
