"""Fills in the manifest from what the stages produced."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path

from blockc.backends import Default
from blockc.backends.base import Backend
from blockc.bundle.folder import ENTRY_GRAPHS, EXPORT_GRAPHS, PLANS, sha256
from blockc.bundle.manifest import (
    FORMAT_VERSION,
    CacheSpec,
    Comparison,
    Decoding,
    Fusion,
    Manifest,
    PlanOptions,
    Proof,
    Provenance,
    Quantization,
    Router,
    Text,
)
from blockc.bundle.signature import (
    ADAPTER_IDS,
    DECODE,
    FORWARD,
    GLOBAL_MASK,
    MEMORY,
    PROMPT_LENGTHS,
    READ,
    SEQUENCE,
    Entry,
    Signature,
    TensorSpec,
)
from blockc.dtypes import DType
from blockc.frontend.weights import Parameters, Weights
from blockc.frontend.weights.proof import valid_proof
from blockc.frontend.weights.sources import Source
from blockc.ir import Graph, ops
from blockc.ir.builder import build_graph
from blockc.ir.entries import Program
from blockc.onnx.config import LoweringConfig
from blockc.onnx.lowering import Lowered
from blockc.spec import Spec, SpecFile, parameter_count
from blockc.verify import unconfirmed_values
from blockc.version import __version__


@dataclass(frozen=True)
class Choices:
    backend: Backend
    device: str
    dtype: DType
    tf32: bool = False
    fuse: bool = True
    plan_options: PlanOptions = field(default_factory=PlanOptions)
    default: Default | None = None
    """Set if the user named no target."""

    @cached_property
    def config(self) -> LoweringConfig:
        config = self.backend.lowering(self.dtype)
        return config if self.fuse else config.unfused()


def signature_of(spec: Spec, graph: Graph) -> Signature:
    types = graph.verify()
    tokens = spec.embeddings
    memory = spec.memory_input_and_mask
    bounds = {stack.main_input: stack.embeddings.vocab for stack in spec.stacks.values() if stack.embeddings}
    bounds |= {GLOBAL_MASK: 2, ADAPTER_IDS: len(spec.adapters) + 1, PROMPT_LENGTHS: spec.limits.sequence + 1}
    bounds |= {"token_type_ids": tokens.token_types} if tokens and tokens.token_types else {}
    return Signature(
        inputs={name: _tensor(types[name], bounds.get(name)) for name in graph.inputs},
        outputs={name: _tensor(types[name]) for name in graph.outputs},
        max_batch=spec.limits.batch,
        max_sequence=spec.limits.sequence,
        masks=({MEMORY: memory[1]} if memory else {}) | ({} if spec.patches else {SEQUENCE: spec.main_mask}),
        max_memory=spec.limits.memory,
        max_global_tokens=spec.limits.global_tokens,
        first_token_is_global=spec.first_token_is_global,
        decoder_start=tokens.start if tokens else (),
        adapters=spec.adapters,
    )


def signature_for(spec: Spec, parameters: Parameters) -> Signature:
    return signature_of(spec, build_graph(spec, parameters))


def draft_manifest(
    folder: Path,
    file: SpecFile,
    weights: Weights,
    program: Program,
    lowered: Mapping[str, Lowered],
    choices: Choices,
    fusions: Iterable[Fusion] = (),
    text: Text | None = None,
    against: Comparison | None = None,
    quantization: Quantization | None = None,
) -> Manifest:
    """The manifest less the check's result, for the files now in the folder."""
    head = file.written.head
    proof = valid_proof(file, weights)
    graph = program.exports[FORWARD]
    entries = {name: _entry(each, ENTRY_GRAPHS[name], lowered) for name, each in program.entries.items()}
    decoding = None
    if head and DECODE in entries:
        inputs = lowered[entries[DECODE].graph].inputs
        decoding = _decoding(program.entries[DECODE], inputs, head.stop, choices.config.step_tokens)
    pools_at_reads = FORWARD in entries and READ in entries[FORWARD].inputs
    return Manifest(
        producer="blockc",
        format_version=FORMAT_VERSION,
        files={path.name: sha256(path) for path in sorted(folder.iterdir())},
        name=file.spec.name,
        target=choices.backend.name,
        is_default_target=choices.default is not None,
        passed_over=choices.default.passed_over if choices.default else None,
        device=choices.device,
        dtype=choices.dtype,
        tf32=choices.tf32,
        fuse=choices.fuse,
        plan_options=choices.plan_options,
        quantization=quantization,
        plan=None,
        parameters=parameter_count(file.spec),
        signature=signature_of(file.spec, graph),
        entries=entries,
        exports={name: _entry(each, EXPORT_GRAPHS[name], lowered) for name, each in program.exports.items()},
        weights=provenance(file, weights),
        versions={"blockc": __version__}
        | {name: version(name) for name in ("numpy", "onnx", "onnx-ir", "torch")},
        check=None,
        against=against,
        proof=Proof(layers=proof.layers, tokens=proof.tokens, subject=proof.subject) if proof else None,
        unconfirmed=unconfirmed_values(file, against, proof) if weights.source else {},
        fusions=tuple(fusions),
        taps=dict(graph.taps),
        spec=asdict(file.spec),
        settings=file.settings,
        decoding=decoding,
        head_alone=file.spec.head.result if file.spec.head and pools_at_reads else None,
        routers=routers_of(graph),
        text=text,
        labels=tuple(head.labels) if head and isinstance(head.labels, list) else (),
        score=head.score.value if head else "identity",
    )


def routers_of(graph: Graph) -> tuple[Router, ...]:
    routers: list[Router] = []
    for node in graph.nodes:
        if isinstance(op := node.op, ops.MoE):
            first = routers[-1].columns.stop if routers else 0
            routers.append(
                Router(scope=str(node.scope), experts=len(op.experts), top_k=op.top_k, first_column=first)
            )
    return tuple(routers)


def _tensor(kind: ops.Type, below: int | None = None) -> TensorSpec:
    return TensorSpec(
        dtype="float32" if kind.element is ops.Element.FLOAT else "int64", shape=kind.shape, below=below
    )


def _entry(graph: Graph, file: str, lowered: Mapping[str, Lowered]) -> Entry:
    types = graph.verify()

    def tensors(names: Iterable[str]) -> dict[str, TensorSpec]:
        return {name: _tensor(types[name]) for name in names if types[name].element is not ops.Element.CACHE}

    return Entry(
        graph=file,
        plan=PLANS[graph.name],
        inputs=tensors(lowered[file].inputs),
        outputs=tensors(graph.outputs),
    )


def _decoding(decode: Graph, inputs: tuple[str, ...], stop: list[int], max_tokens: int) -> Decoding:
    kinds: dict[str, list[CacheSpec]] = {"caches": [], "states": [], "memories": []}
    for node in decode.nodes:
        pasts = node.inputs[len(node.inputs) - node.op.cache_count :]
        for past, present in zip_longest(pasts, node.outputs[1:] if pasts else ()):
            kind = (
                "states" if isinstance(node.op, ops.LinearAttention) else "caches" if present else "memories"
            )
            kinds[kind].append(CacheSpec(past=past, present=present, shape=decode.inputs[past].shape))
    return Decoding.model_validate(kinds | {"inputs": inputs, "most_tokens": max_tokens, "stop": stop})


def provenance(file: SpecFile, weights: Weights) -> Provenance:
    if not (weights.source and weights.layout):
        names = file.written.lora.adapters if file.written.lora else {}
        return Provenance(seed=weights.seed, lora=dict.fromkeys(names, Provenance(seed=weights.seed)))
    lora = {name: _origin(source) for name, source in weights.adapters.items()}
    details = {
        "key": file.written.weights.key,
        "layout": weights.layout.record(),
        "lora": lora,
        "ignored": weights.ignored,
    }
    return _origin(weights.source).model_copy(update=details)


def _origin(source: Source) -> Provenance:
    hashes = {Path(folder, path.name).as_posix(): sha256(path) for path, folder in source.files.items()}
    return Provenance(source=source.repository.name, revision=source.repository.revision, sha256=hashes)
