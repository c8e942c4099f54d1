"""Fills in the manifest from what the stages produced."""

from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from blockc.check import unconfirmed_values
from blockc.ir import Graph, ops
from blockc.lowering import Lowered
from blockc.runtime.bundle import GRAPH, STEP_GRAPH, sha256
from blockc.runtime.manifest import (
    FORMAT_VERSION,
    Comparison,
    Decoding,
    Manifest,
    Provenance,
    Signature,
    TensorSpec,
    Text,
)
from blockc.spec import Spec, SpecFile, parameter_count
from blockc.version import __version__
from blockc.weights import Weights

# Enough for products to run at full speed. It bounds a step's scores, activations and logits.
_MOST_STEP_TOKENS = 512


def signature_of(spec: Spec, graph: Graph) -> Signature:
    types, tokens = graph.verify(), spec.embeddings
    bounds = {"input_ids": tokens.vocab, "token_type_ids": tokens.token_types} if tokens else {}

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
    )


def draft_manifest(
    folder: Path,
    file: SpecFile,
    weights: Weights,
    graph: Graph,
    lowered: Mapping[str, Lowered],
    target: str,
    dtype: str,
    tf32: bool,
    text: Text | None,
    against: Comparison | None,
) -> Manifest:
    """All but the check's result, for the files now in the folder."""
    head, step = file.written.head, lowered.get(STEP_GRAPH)
    return Manifest(
        producer="blockc",
        format_version=FORMAT_VERSION,
        files={path.name: sha256(path) for path in sorted(folder.iterdir())},
        name=file.spec.name,
        target=target,
        dtype=dtype,
        tf32=tf32,
        plan=None,
        parameters=parameter_count(file.spec),
        signature=signature_of(file.spec, graph),
        weights=_provenance(file, weights),
        versions={"blockc": __version__}
        | {name: version(name) for name in ("numpy", "onnx", "onnx-ir", "torch")},
        check=None,
        against=against,
        unconfirmed=unconfirmed_values(file, against) if weights.source else {},
        fusions=tuple((step or lowered[GRAPH]).fusions),
        taps=dict(graph.taps),
        spec=asdict(file.spec),
        decoding=Decoding(caches=tuple(step.caches), most_tokens=_MOST_STEP_TOKENS, stop=tuple(head.stop))
        if step and head
        else None,
        text=text,
        labels=tuple(head.labels) if head and isinstance(head.labels, list) else (),
        score=head.score.value if head else "identity",
    )


def _provenance(file: SpecFile, weights: Weights) -> Provenance:
    if not (weights.source and weights.layout):
        return Provenance(seed=weights.seed)
    return Provenance(
        source=weights.source.repository.name,
        revision=weights.source.repository.revision,
        key=file.written.weights.key,
        layout=weights.layout.record(),
        sha256={path.name: sha256(path) for path in weights.source.files},
    )
