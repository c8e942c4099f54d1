"""The format of `manifest.json`."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from blockc.bundle.signature import DECODE, ENCODE, FORWARD, Entry, FileName, Record, Signature
from blockc.devices import CPU, CUDA
from blockc.dtypes import FP8, DType

FORMAT_VERSION = 4
SAMPLER = "sampler.json"
"""The file of the kernels that choose tokens on a GPU."""


def stage_of(node: str) -> str | None:
    """The sublayer, or other part of the spec, that a graph's node is named after."""
    match = re.match(r"(encoder\.)?(layers\.\d+\.\w+|embeddings|final_norm|head)", node)
    return match[0] if match else None


class CacheSpec(Record):
    past: str
    present: str | None
    shape: tuple[int | str, ...]


class Decoding(Record):
    """The caches and limits of the entry `decode`."""

    caches: tuple[CacheSpec, ...]
    """Keys and values, which are updated in place."""
    states: tuple[CacheSpec, ...]
    """Linear attention's sums, which are ordinary inputs and outputs."""
    memories: tuple[CacheSpec, ...]
    """The outputs of `encode`, which a step only reads."""
    inputs: tuple[str, ...]
    most_tokens: Annotated[int, Field(ge=1)]
    """The most in one call, unless that call takes just one token for each row."""
    stop: tuple[int, ...]


class Router(Record):
    scope: str
    experts: int
    top_k: int
    first_column: int

    @property
    def columns(self) -> slice:
        """This router's columns of the output `expert_ids`."""
        return slice(self.first_column, self.first_column + self.top_k)


class Text(Record):
    """How to use the bundle's tokenizer."""

    source: str
    revision: str | None
    token_types: bool
    """Whether the model is given the tokenizer's token types, rather than zeros."""
    special_tokens: dict[str, str]
    """What a chat template may refer to, such as `bos_token`."""
    prompts: dict[str, str]
    default_prompt: str | None
    truncation_side: Literal["left", "right"] = "right"
    """For a tokenizer that has no limit of its own."""
    templated: bool = False
    """Whether the texts to embed or score go through the chat template."""
    generation_prompt: bool = True


class Provenance(Record):
    """Where the weights came from: a checkpoint, or else a seed."""

    source: str | None = None
    revision: str | None = None
    key: str | None = None
    layout: dict[str, Any] | None = None
    sha256: dict[str, str] = {}
    seed: int | None = None
    lora: "dict[str, Provenance]" = {}
    ignored: tuple[str, ...] = ()
    """The learned tensors that only the user's own `ignore` excuses."""


class Fusion(Record):
    scope: str
    pattern: str
    kernel: str | None
    """The fused operator, or None if the pattern was written as separate ones."""
    reasons: tuple[str, ...]
    """Why each kernel that comes earlier in the target's list was not taken."""
    note: str | None = None


class Bound(Record):
    """A relative L2 error, the reference's own rounding noise, and the budget that follows from it."""

    error: float
    noise: float
    budget: float

    @property
    def passed(self) -> bool:
        return self.error <= self.budget

    @property
    def share(self) -> float:
        return self.error / self.budget if self.budget else math.inf if self.error else 0.0


class Measure(Record):
    overall: Bound
    worst_token: Bound
    worst_probe: str

    @property
    def passed(self) -> bool:
        return self.overall.passed and self.worst_token.passed

    @property
    def share(self) -> float:
        """The share of its budget that the error takes."""
        return max(self.overall.share, self.worst_token.share)


class StoredMatrix(Record):
    """Where `model.onnx` holds a quantised parameter."""

    tensors: dict[str, str]
    """The initializers, under the names of the fields of `Quantized`."""
    rows: tuple[int, int]
    layout: Literal["blocks", "columns", "rows"]
    format: dict[str, Any]
    input_zero: int


class Quantization(Record):
    kind: str
    rounds_activations: bool
    calibration: str
    """What it was calibrated on. The inputs themselves are not kept."""
    most_loss: float
    matrices: dict[str, StoredMatrix]
    wide: dict[str, str]
    """The projections that are not quantised, and why."""

    @property
    def activations(self) -> str:
        """The type of the products' inputs, if they are rounded."""
        return FP8 if self.kind == FP8 else "int8"


class Loss(Record):
    """The engine's distance from the unquantised reference."""

    inputs: str
    measure: str
    value: float
    bound: float


class Agreement(Record):
    """A language model's predictions against those of its own weights in fp32."""

    inputs: str
    tokens: int
    top_1: float
    """The share of the tokens after which both find the same token likeliest."""
    divergence: float
    """The mean KL divergence, in nats."""


class FullLength(Record):
    """The engine on one row that only a reference on the GPU can afford."""

    tokens: int
    outputs: dict[str, Measure]


class CheckResult(Record):
    device: str
    """Where `outputs` was measured."""
    engine_has_run: bool
    """False while only the graph has been checked, on the CPU."""
    why_not_run: str | None = None
    probes: tuple[str, ...]
    longest: int
    outputs: dict[str, Measure]
    sublayers: dict[str, Measure] = {}
    """Each stage judged on its own input. Filled only for a model that amplifies rounding."""
    structure: dict[str, Measure] = {}
    """For half precision: the same nodes with fp32 types, which shows faults that rounding would hide."""
    steps: dict[str, Measure] = {}
    """For a decoder: `decode`, fed in pieces on its cache."""
    unreached_experts: tuple[str, ...] = ()
    """The experts that no token of any probe was routed to. Their weights are unchecked."""
    kernels: int = 0
    """The quantised products that matched exact arithmetic on their own input."""
    losses: tuple[Loss, ...] = ()
    agreement: Agreement | None = None
    full_length: FullLength | None = None
    measured_on: str | None = None
    """Where the last four were measured, if `build` has since run the probes on another engine."""

    def confirmed_on(self, device: str, outputs: dict[str, Measure]) -> "CheckResult":
        earlier = self.measured_on or self.device
        has_figures = self.losses or self.agreement or self.full_length
        changes = {"device": device, "engine_has_run": True, "why_not_run": None, "outputs": outputs}
        return self.model_copy(
            update=changes | {"measured_on": earlier if has_figures and earlier != device else None}
        )


class Comparison(Record):
    """The reference against the user's own model."""

    subject: str
    longest: int
    outputs: dict[str, Measure]


class Proof(Record):
    """The comparison that `blockc import` made."""

    layers: int
    tokens: int
    subject: str = "transformers"


@dataclass(frozen=True)
class PlanInfo:
    """What a built engine is tied to."""

    library: str
    system: str
    architectures: tuple[str, ...]
    instructions: tuple[str, ...] = ()
    """The instruction sets that the CPU must have."""
    notes: tuple[str, ...] = ()


class PlanOptions(Record):
    """What the user asked of the plan. A later `build` follows it too."""

    architectures: tuple[str, ...] = ()
    optimize_for: tuple[int, int] | None = None
    """The rows, and the tokens in each."""


class Ownership(Record):
    """The fields that every format version has: enough to know which files blockc wrote."""

    producer: Literal["blockc"]
    format_version: int
    files: dict[FileName, str]
    """The SHA-256 of each file beside the manifest."""


class Manifest(Ownership):
    name: str
    target: str
    device: Annotated[str, Field(pattern=f"^({CPU}|{CUDA})$")]
    dtype: DType
    tf32: bool
    plan: PlanInfo | None
    parameters: int
    signature: Signature
    entries: dict[str, Entry]
    """What the engine runs."""
    exports: dict[str, Entry]
    """The graphs that take a padded batch, for use without blockc."""
    weights: Provenance
    versions: dict[str, str]
    check: CheckResult | None
    """None only while the bundle is staged. A bundle is published once it has passed."""
    against: Comparison | None
    unconfirmed: dict[str, str]
    """Spec values that leave no trace in the weights, and that no comparison has confirmed."""
    fusions: tuple[Fusion, ...]
    taps: dict[str, str]
    """For each stage of the model, the graph value that holds the residual stream after it."""
    spec: dict[str, Any]
    settings: tuple[str, ...] = ()
    """What `--set` changed in the bundle's copy of the spec."""
    fuse: bool = True
    plan_options: PlanOptions = PlanOptions()
    decoding: Decoding | None = None
    text: Text | None = None
    routers: tuple[Router, ...] = ()
    labels: tuple[str, ...] = ()
    score: Literal["identity", "sigmoid", "tanh"] = "identity"
    quantization: Quantization | None = None
    head_alone: str | None = None
    """The output that `forward` can give without computing the last layer at every token."""
    proof: Proof | None = None
    is_default_target: bool = False
    passed_over: str | None = None
    """Why the default target is not a faster one."""

    @model_validator(mode="after")
    def _has_its_entries(self) -> Self:
        wanted = {FORWARD} if not self.decoding else {ENCODE, DECODE} if self.decoding.memories else {DECODE}
        if self.entries.keys() != wanted or FORWARD not in self.exports:
            raise ValueError(f"its entries must be {sorted(wanted)}, and it must export `{FORWARD}`")
        return self

    def as_exported(self) -> Self:
        """The manifest of an engine that would run `model.onnx`."""
        changes = {"entries": {FORWARD: self.exports[FORWARD]}, "decoding": None, "head_alone": None}
        return self.model_copy(update=changes)

    def for_graphs_on(self, target: str) -> Self:
        """The manifest of an engine that would run the fp32 graphs on that target, in place of the IR."""
        return self.model_copy(update={"target": target, "dtype": DType.FP32})

    @property
    def head(self) -> dict[str, Any]:
        """The resolved spec's head, which is empty if there is none."""
        return self.spec["head"] or {}

    @property
    def lacks_sampler(self) -> bool:
        return self.device == CUDA and self.decoding is not None and SAMPLER not in self.files

    @property
    def graphs(self) -> list[str]:
        return list(dict.fromkeys(entry.graph for entry in (*self.exports.values(), *self.entries.values())))

    @property
    def precision(self) -> str:
        """The coarsest rounding that the real engine may use."""
        return self._with_activations("tf32" if self.tf32 else self.dtype.value)

    @property
    def graph_precision(self) -> str:
        return self._with_activations(self.dtype.value)

    def _with_activations(self, floats: str) -> str:
        """Such as `fp16+int8`, or in fp32 just `int8`."""
        if not (self.quantization and self.quantization.rounds_activations):
            return floats
        narrow = self.quantization.activations
        return narrow if floats == DType.FP32 else f"{floats}+{narrow}"

    @property
    def rounds_activations(self) -> bool:
        return self.quantization is not None and self.quantization.rounds_activations
