"""Whether the proof that `blockc import` wrote into a spec still applies."""

import hashlib
import json
from pathlib import Path
from typing import cast

from blockc.frontend.weights import Weights
from blockc.spec import SpecFile
from blockc.spec.schema.whole import ProofSection

_NOT_ABOUT_THE_ARITHMETIC = ("name", "limits", "text", "lora", "training", "proof")
# A shipped layout grows with the heads that its family imports. These are the forms that stored specs hashed.
_EARLIER_LAYOUTS = Path(__file__).with_name("earlier_layouts.jsonl")


def digest(file: SpecFile, weights: Weights) -> str:
    """A hash of what was compared, except the tensors' values: the spec's keys, layout and config.json."""
    return _digest(file, weights, weights.layout and weights.layout.record())


def valid_proof(file: SpecFile, weights: Weights) -> ProofSection | None:
    if not (proof := file.written.proof):
        return None
    layouts = [weights.layout and weights.layout.record()]
    if (written := file.written.weights.layout) and written.model_fields_set == {"base"}:
        earlier = map(json.loads, _EARLIER_LAYOUTS.read_bytes().splitlines())
        layouts += [layout for layout in earlier if layout["name"] == written.base]
    return proof if any(proof.digest == _digest(file, weights, layout) for layout in layouts) else None


def _digest(file: SpecFile, weights: Weights, layout: object) -> str:
    content = cast(dict[str, object], file.root.data())
    described = [
        {key: value for key, value in content.items() if key not in _NOT_ABOUT_THE_ARITHMETIC},
        layout,
        weights.source and weights.source.repository.json("config.json"),
    ]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:12]
