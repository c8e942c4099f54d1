"""How each engine does a workload. All take ids on the host, and bring their result back to it."""

import inspect
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import blockc
from benchmarks.gpu.exported import build_exported, load_exported
from benchmarks.gpu.workloads import DTYPES, ENCODER, TEMPERATURE, TOP_P, Workload
from blockc.backends import BACKENDS
from blockc.backends.buckets import COARSE
from blockc.bundle.folder import WEIGHTS
from blockc.driver.built_files import add_plan, add_sampler
from blockc.driver.compile import lower_program, optimized_program
from blockc.driver.describe import Choices, draft_manifest
from blockc.dtypes import DType
from blockc.frontend.weights import load_weights
from blockc.onnx.lowering import save
from blockc.progress import silent
from blockc.runtime.loading import start_engine
from blockc.runtime.sampling import Draw, Sampling
from blockc.spec import read_spec

ORACLE, EAGER, COMPILED = "fp32", "eager", "torch.compile"
EXPORTED = {"export+tensorrt": "tensorrt", "export+tensorrt-rtx": "tensorrt-rtx"}
"""The peers that build a plan from `torch.onnx.export`, and the library of each."""

Embed = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Job:
    prepare: Callable[[], object]
    """Not timed."""
    call: Callable[[int], object]
    """Timed. It is given the step's number."""
    result: Callable[[], np.ndarray]
    """What is compared: embeddings, or the logits after the last step."""


def encoder_job(embed: Embed, workload: Workload, vocab: int) -> Job:
    passes = workload.passes(vocab)
    batches = []

    def prepare() -> None:
        batches[:] = next(passes)

    return Job(prepare, lambda number: embed(*batches[number]), lambda: embed(*workload.inputs(vocab)))


def in_buckets(embed: Embed) -> Embed:
    """Padded to a few shapes, as a service would do for a peer whose CUDA graphs need them."""

    def padded(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        rows, length = ids.shape
        margins = (0, COARSE.rows(rows) - rows), (0, COARSE.length(length) - length)
        ids, mask = np.pad(ids, margins), np.pad(mask, margins)
        mask[rows:, 0] = 1
        return embed(ids, mask)[:rows]

    return padded


def build_engine(target: str, model: str, source: Path, device: str, loads: list[Workload]) -> blockc.Engine:
    """As `compile` does, less its check on the CPU, which takes minutes at these sizes."""
    folder, dtype = source.with_name(f"{model}-{target}"), DTYPES[model][0]
    spec = blockc.import_model(
        source, folder.with_suffix(".yaml"), head="pooling" if model == ENCODER else None
    )
    limits = {
        "limits.batch": max(len(each.lengths) for each in loads),
        "limits.sequence": max(max(each.lengths) + each.steps for each in loads),
    }
    file = read_spec(spec, limits)
    choices = Choices(BACKENDS[target], device, DType(dtype))
    weights = load_weights(file)
    program = optimized_program(file.spec, weights.rounded(choices.dtype), choices.config)
    lowered = lower_program(program, choices.config)
    folder.mkdir()
    save(lowered, folder, WEIGHTS, silent)
    fusions = choices.backend.write_entries(folder, program, lowered, weights.parameters)
    manifest = draft_manifest(folder, file, weights, program, lowered, choices, fusions)
    manifest = add_sampler(blockc.Bundle(folder, manifest))
    if choices.backend.builds_plans:
        manifest = add_plan(blockc.Bundle(folder, manifest), choices.backend.require_device(device), silent)
    return start_engine(blockc.Bundle(folder, manifest))


def blockc_job(engine: blockc.Engine, workload: Workload, vocab: int) -> Job:
    def embed(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        found = engine.run(input_ids=ids, attention_mask=mask, outputs=["sentence_embedding"])
        return found["sentence_embedding"]

    if workload.model == ENCODER:
        return encoder_job(embed, workload, vocab)
    ids, _ = workload.inputs(vocab)
    cache, greedy = engine.new_cache(*ids.shape), [Draw()] * len(ids)
    sampling = Sampling(TEMPERATURE, top_p=TOP_P) if workload.samples else Sampling()
    random = sampling.generator(0)
    prompts, *steps = np.split(ids, range(workload.lengths[0], ids.shape[1]), axis=1)
    calls = [each.tolist() for each in steps or [prompts]]

    def prepare() -> None:
        for row in range(len(ids)):
            cache.clear(row)
        if steps:
            cache.extend(list(prompts))

    def result() -> np.ndarray:
        """The logits come by another way than the timed tokens, so each token must be their likeliest."""
        prepare()
        chosen = [cache.choose(tokens, greedy) for tokens in calls][-1]
        prepare()
        logits = [cache.extend(tokens) for tokens in calls][-1]
        if (logits[range(len(ids)), chosen] < logits.max(1)).any():
            raise RuntimeError("the timed calls choose other tokens than the logits say")
        return logits

    return Job(prepare, lambda step: cache.choose(calls[step], [sampling.draw(random) for _ in ids]), result)


def load_peer(name: str, model: str, source: Path, device: str) -> Any:
    dtype = torch.float32 if name == ORACLE else DTYPES[model][1]
    if model == ENCODER:
        loaded = transformers.BertModel.from_pretrained(source, dtype=dtype, add_pooling_layer=False)
    else:
        loaded = transformers.LlamaForCausalLM.from_pretrained(source, dtype=dtype)
    return loaded.to(device).eval().requires_grad_(False)


def exported_job(name: str, module: Any, source: Path, workload: Workload, vocab: int) -> Job:
    """For a workload without steps, since `torch.onnx.export` gives no cache that is updated in place."""
    target = EXPORTED[name]
    folder = Path(tempfile.mkdtemp(dir=source.parent))
    entry = build_exported(target, module, workload, folder, BACKENDS[target].require_device("cuda"))
    run = load_exported(target, folder, entry)
    return encoder_job(in_buckets(run) if workload.fresh_batches else run, workload, vocab)


def peer_job(name: str, module: Any, workload: Workload, vocab: int) -> Job:
    """With PyTorch's fused attention, a mask only where there is padding, and no cache in prefill."""

    def fast(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return (
            torch.compile(function, mode="reduce-overhead", dynamic=bool(workload.fresh_batches))
            if name == COMPILED
            else function
        )

    def sent(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(module.device)

    @fast
    def pooled(tokens: torch.Tensor, real: torch.Tensor | None) -> torch.Tensor:
        states = module(tokens, real).last_hidden_state.float()
        return (
            states.mean(1) if real is None else (states * real[..., None]).sum(1) / real.sum(1, keepdim=True)
        )

    def embed(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        is_whole = mask.all() and not workload.fresh_batches
        return pooled(sent(ids), None if is_whole else sent(mask)).cpu().numpy()

    if workload.model == ENCODER:
        needs_buckets = name == COMPILED and workload.fresh_batches
        return encoder_job(in_buckets(embed) if needs_buckets else embed, workload, vocab)
    ids, _ = workload.inputs(vocab)
    prompts, *steps = map(
        np.ascontiguousarray, np.split(ids, range(workload.lengths[0], ids.shape[1]), axis=1)
    )
    calls, cache = steps or [prompts], None
    # transformers has renamed it, and takes an unknown keyword without a word.
    keyword = "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"
    if steps and name == COMPILED:
        cache = transformers.StaticCache(module.config, ids.shape[1])

    def logits(tokens: torch.Tensor) -> torch.Tensor:
        return module(tokens, **{keyword: cache}, use_cache=bool(steps), logits_to_keep=1).logits[:, 0]

    def prepare() -> None:
        nonlocal cache
        if steps and name == COMPILED:
            cache.reset()
        elif steps:
            cache = transformers.DynamicCache()
        if steps:
            logits(sent(prompts))

    def result() -> np.ndarray:
        prepare()
        return [step(sent(tokens)).float().cpu().numpy() for tokens in calls][-1]

    def choose(scores: torch.Tensor) -> torch.Tensor:
        if not workload.samples:
            return scores.argmax(1)
        kept = transformers.TopPLogitsWarper(TOP_P)(None, scores.float() / TEMPERATURE)
        return kept.softmax(1).multinomial(1)

    step = fast(logits)
    return Job(prepare, lambda number: choose(step(sent(calls[number]))).tolist(), result)
