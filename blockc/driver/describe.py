"""Fills in the manifest from what the stages produced."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

from blockc.backends.runner import INDUCTOR
from blockc.bundle.folder import ENCODER_GRAPH, GRAPH, READING_GRAPH, STEP_GRAPH, sha256
from blockc.bundle.manifest import (
    FORMAT_VERSION,
    Comparison,
    Decoding,
    Manifest,
    Proof,
    Provenance,
    Quantization,
    Router,
    Text,
)
from blockc.bundle.signature import ADAPTER_IDS, GLOBAL_MASK, MEMORY, SEQUENCE, Signature, TensorSpec
from blockc.dtypes import DType
from blockc.frontend.weights import Parameters, Weights
from blockc.frontend.weights.proof import valid_proof
from blockc.frontend.weights.sources import Source
from blockc.ir import Graph, build_graph, ops
from blockc.onnx.lowering import Lowered
from blockc.onnx.targets import TARGETS, Target
from blockc.spec import Spec, SpecFile, parameter_count
from blockc.verify import unconfirmed_values
from blockc.version import __version__


@dataclass(frozen=True)
class Choices:
    target: str
    device: str
    dtype: DType
    tf32: bool = False
    fuse: bool = True

    @property
    def backend(self) -> Target:
        backend = TARGETS[self.target][self.dtype]
        return backend if self.fuse else backend.unfused()


def signature_of(spec: Spec, graph: Graph) -> Signature:
    types, tokens, memory = graph.verify(), spec.embeddings, spec.memory_input_and_mask
    bounds = {stack.main_input: stack.embeddings.vocab for stack in spec.stacks.values() if stack.embeddings}
    bounds |= {GLOBAL_MASK: 2, ADAPTER_IDS: len(spec.adapters) + 1}
    bounds |= {"token_type_ids": tokens.token_types} if tokens and tokens.token_types else {}

    def tensor(name: str) -> TensorSpec:
        is_float = types[name].element is ops.Element.FLOAT
        return TensorSpec(
            dtype="float32" if is_float else "int64", shape=types[name].shape, below=bounds.get(name)
        )

    return Signature(
        inputs={name: tensor(name) for name in graph.inputs},
        outputs={name: tensor(name) for name in graph.outputs},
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
    graph: Graph,
    lowered: Mapping[str, Lowered],
    choices: Choices,
    text: Text | None = None,
    against: Comparison | None = None,
    quantization: Quantization | None = None,
) -> Manifest:
    """All but the check's result, for the files now in the folder."""
    head, step = file.written.head, lowered.get(STEP_GRAPH)
    proof = valid_proof(file, weights)
    served = [each for name, each in lowered.items() if name != GRAPH or len(lowered) == 1]
    return Manifest(
        producer="blockc",
        format_version=FORMAT_VERSION,
        files={path.name: sha256(path) for path in sorted(folder.iterdir())},
        name=file.spec.name,
        target=choices.target,
        device=choices.device if choices.target == INDUCTOR else None,
        dtype=choices.dtype,
        tf32=choices.tf32,
        fuse=choices.fuse,
        quantization=quantization,
        plan=None,
        parameters=parameter_count(file.spec),
        signature=signature_of(file.spec, graph),
        weights=provenance(file, weights),
        versions={"blockc": __version__}
        | {name: version(name) for name in ("numpy", "onnx", "onnx-ir", "torch")},
        check=None,
        against=against,
        proof=Proof(layers=proof.layers, tokens=proof.tokens) if proof else None,
        unconfirmed=unconfirmed_values(file, against, proof) if weights.source else {},
        fusions=tuple(fusion for each in served for fusion in each.fusions),
        taps=dict(graph.taps),
        spec=asdict(file.spec),
        settings=file.settings,
        decoding=_decoding(step, lowered.get(ENCODER_GRAPH), head.stop, choices.backend.step_tokens)
        if step and head
        else None,
        head_alone=file.spec.head.result if file.spec.head and READING_GRAPH in lowered else None,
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
                Router(scope=node.scope, experts=len(op.networks), top_k=op.top_k, first_column=first)
            )
    return tuple(routers)


def _decoding(step: Lowered, encoder: Lowered | None, stop: list[int], most_tokens: int) -> Decoding:
    return Decoding(
        caches=tuple(step.caches),
        states=tuple(step.states),
        memories=tuple(step.memories),
        inputs=step.inputs,
        encoder_inputs=encoder.inputs if encoder else (),
        most_tokens=most_tokens,
        stop=tuple(stop),
    )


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
    hashes = {path.name: sha256(path) for path in source.files}
    return Provenance(source=source.repository.name, revision=source.repository.revision, sha256=hashes)
