"""Whether the proof that `blockc import` wrote into a spec still applies."""

import hashlib
import json
from typing import cast

from blockc.frontend.weights import Weights
from blockc.spec import SpecFile
from blockc.spec.schema.whole import ProofSection

_NOT_ABOUT_THE_ARITHMETIC = ("name", "limits", "text", "lora", "training", "proof")


def digest(file: SpecFile, weights: Weights) -> str:
    """A hash of what was compared, except the tensors' values: the spec's keys, layout and config.json."""
    content = cast(dict[str, object], file.root.data())
    described = [
        {key: value for key, value in content.items() if key not in _NOT_ABOUT_THE_ARITHMETIC},
        weights.layout and weights.layout.record(),
        weights.source and weights.source.repository.json("config.json"),
    ]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:12]


def valid_proof(file: SpecFile, weights: Weights) -> ProofSection | None:
    proof = file.written.proof
    return proof if proof and proof.digest == digest(file, weights) else None
