"""Which probes a spec needs."""

import math

from blockc.bundle.signature import Signature
from blockc.spec import Spec, parameter_count
from blockc.spec.model import AttentionKind
from blockc.verify.input_generator import InputGenerator
from blockc.verify.rows import Probe

# What the longest probe may cost: a few seconds of float64, and 1 GiB of attention scores.
_MAX_FLOPS = 1e11
_MAX_SCORES = 2**28
# With a bias, a cap or linear attention, the reference holds several copies of the scores in float64.
_MAX_EXPLICIT_SCORES = 2**24
_MAX_LOGITS = 2**25
_ALWAYS_AFFORDABLE = 64
_SEVERAL_BLOCKS = 301
_WIDEST_BRIEF_WINDOW = 512
# A mask for every pair of tokens is stored in the bundle, and takes 16 MiB at this length.
_LONGEST_MASK = 2048

RIGHT, LEFT, GAPS = "padded on the right", "padded on the left", "padding between tokens"
LONG_ROWS = "padded, with long rows"
STEPPED = (
    RIGHT,
    "no padding",
    "longer than the window",
    "every distance",
    "longest",
    "every adapter",
    "memories of every kind",
)
"""The probes for `decode` on the CPU. That entry never sees padding, and each row costs several calls."""


def short_probes(spec: Spec, signature: Signature) -> list[Probe]:
    """Every load of a bundle replays the first of these probes."""
    generator = InputGenerator(signature, seed=0)
    if spec.patches:
        # An image is many tokens, so only a pooled head with few outputs needs many images.
        head = spec.head
        has_few_outputs = head and head.pool and (head.output.size if head.output else spec.width) < 64
        images = max(24 if has_few_outputs else 3, 1 + len(spec.adapters))
        return generator.make("one image", ["1"]) + generator.make("several images", ["1"] * images)
    probes = [
        *generator.make(RIGHT, ["1" * 19, "1" * 7, "1", ""]),
        *generator.make(LEFT, ["0" * 4 + "1" * 9, "0" * 11 + "11"]),
        *generator.make(GAPS, ["0110100011101", "1000000000001"]),
        *generator.make("nothing but padding", ["000", "000"]),
        *generator.make("one token", ["1"]),
        *generator.make("no padding", ["1" * 16] * 2),
    ]
    if not spec.embeddings:
        # At this size a norm's eps matters as much as its variance.
        probes += generator.make("small values", ["1" * 5], size=2**-10)
        # The square of 900 overflows fp16. Rows of a single token keep softmax from turning that into noise.
        for probe in generator.make("one large value", ["1", "1"], memories=["1", "1"]):
            probe.inputs[spec.main_input][:, 0, -1] = 900
            probes.append(probe)
    if spec.head and spec.head.pool:
        probes += generator.make("many rows", ["1" * (1 + row % 4) for row in range(24)])
    probes += _end_token_probes(spec, generator)
    if spec.adapters:
        probes += generator.make("every adapter", ["1" * 6] * (1 + len(spec.adapters)))
    experts = [layer.ffn.experts for layer in spec.layers if layer.ffn.experts]
    if rounds := max((math.ceil(each.count / each.top_k) for each in experts), default=0):
        # Short rows, because a near-tie that goes the other way on another machine spoils its whole row.
        probes += generator.make("every expert", ["1"] * 16 + ["1" * 16] * min(rounds, 64))
    return probes


def variant_probes(spec: Spec, signature: Signature) -> list[Probe]:
    """Probes for faults that show only on longer rows, or with a memory."""
    if spec.patches:
        return []
    generator = InputGenerator(signature, seed=1)
    probes = []
    length, memory = (_past_the_windows(each) for each in (spec, spec.encoder))
    if length or memory:
        rows = [["1" * (size or 9), "0" * ((size or 9) - 1) + "1"] for size in (length, memory)]
        probes += generator.make("longer than the window", rows[0], memories=rows[1])
    if any(lengths := [_several_blocks(each) for each in (spec, spec.encoder)]):
        rows = [
            ["1" * size, "01" * (size // 3), "0" * (size // 5) + "1" * (size - size // 5)]
            for size in (each or 9 for each in lengths)
        ]
        probes += generator.make("several blocks", rows[0], memories=rows[1])
    if any(lengths := [_past_the_buckets(each) for each in (spec, spec.encoder)]):
        rows = [["1" * (size or 9)] for size in lengths]
        probes += generator.make("every distance", rows[0], memories=rows[1])
    if spec.limits.memory:
        memories = ["1" * 23, "", "0011010", "0001"]
        probes += generator.make("memories of every kind", ["1" * 7] * 4, memories)
    return probes


def longest_probes(spec: Spec, signature: Signature) -> list[Probe]:
    if spec.patches:
        return []
    length = _affordable_length(spec)
    if spec.encoder:
        memory = _affordable_length(spec.encoder)
    else:
        memory = length if length < spec.limits.sequence else 2**12
    return InputGenerator(signature, seed=2).make("longest", ["1" * length], memories=["1" * memory])


def make_probes(spec: Spec, signature: Signature) -> list[Probe]:
    # Runtimes pick other kernels for a batch like a service's than for small or single rows.
    length = min(128, _affordable_length(spec), max(16, _MAX_LOGITS // (4 * _logits_per_token(spec))))
    rows = ["1" * math.ceil(length / part) for part in (1, 2, 5, 9, 16, 30, 64, 99)]
    batch = [] if spec.patches else InputGenerator(signature, seed=3).make(LONG_ROWS, rows)
    probes = short_probes(spec, signature) + variant_probes(spec, signature)
    return probes + batch + longest_probes(spec, signature)


def brief_probes(spec: Spec, signature: Signature, past: int) -> list[Probe]:
    """A few seconds' worth, for a model that takes one unpadded row at a time. The first exceeds `past`."""
    if spec.patches:
        return short_probes(spec, signature)
    windows = [layer.attention.window or 0 for layer in spec.layers]
    widest = max((window for window in windows if window <= _WIDEST_BRIEF_WINDOW), default=0)
    distances = min(_past_the_buckets(spec), _WIDEST_BRIEF_WINDOW + 8)
    longest = max(_ALWAYS_AFFORDABLE, past + 8, widest + 8, distances)
    lengths = [longest, 7, 1, *([2, 3, 4] * 7 if spec.head and spec.head.pool and spec.head.output else [])]
    generator = InputGenerator(signature, seed=4)
    probes = generator.make("brief", ["1" * length for length in lengths])
    if memory := min(_past_the_buckets(spec.encoder), _WIDEST_BRIEF_WINDOW + 8):
        probes += generator.make("brief", ["111"], memories=["1" * memory])
    return probes + _end_token_probes(spec, generator)


def _end_token_probes(spec: Spec, generator: InputGenerator) -> list[Probe]:
    """Rows that hold the pooled id twice, and not at their ends."""
    if not spec.head or spec.head.end_token is None:
        return []
    probes = generator.make("the end token", ["1" * 9, "0011111"])
    for probe in probes:
        probe.inputs[spec.main_input][:, 3:6:2] = spec.head.end_token
    return probes


def _past_the_buckets(spec: Spec | None) -> int:
    """A length at which every row of a table of relative positions is read."""
    tables = (x.attention.relative_bias or x.attention.disentangled for x in spec.layers) if spec else ()
    farthest = max((table.distance for table in tables if table), default=0)
    return min(farthest + 8, _affordable_length(spec)) if spec and farthest else 0


def _past_the_windows(spec: Spec | None) -> int:
    windows = [layer.attention.window or 0 for layer in spec.layers] if spec else []
    widest = max((window for window in windows if spec and window < spec.limits.sequence), default=0)
    return widest + 8 if widest else 0


def _several_blocks(spec: Spec | None) -> int:
    """A length at which blockwise attention has blocks with neighbours on both sides."""
    if not spec:
        return 0
    lengths = [0]
    for each in (layer.attention for layer in spec.layers):
        if each.sparse:
            lengths.append(each.sparse.telling_length)
        elif each.kind is AttentionKind.LINEAR or (each.window and each.window < spec.limits.sequence):
            lengths.append(max(_SEVERAL_BLOCKS, 4 * (each.window or 0)))
    # On a row with fewer blocks than a sparse layer attends to, dense attention would pass too.
    is_sparse = any(layer.attention.sparse for layer in spec.layers)
    return min(max(lengths), spec.limits.sequence if is_sparse else _affordable_length(spec))


def affordable_tokens(spec: Spec) -> int:
    """How many tokens the reference can afford in total, if they come in short rows."""
    return int(min(_MAX_FLOPS / _flops_per_token(spec), _MAX_LOGITS / _logits_per_token(spec), 2**12))


def _flops_per_token(spec: Spec) -> int:
    return 2 * (parameter_count(spec, under="layers.") + parameter_count(spec, under="head."))


def _logits_per_token(spec: Spec) -> int:
    return spec.head.output.size if spec.head and spec.head.output and not spec.head.pools_first else 1


def _flops_per_pair(spec: Spec) -> int:
    return sum(4 * layer.attention.heads * layer.attention.head_size for layer in spec.layers)


def flops_of_a_row(spec: Spec, length: int) -> int:
    return length * (_flops_per_token(spec) + length * _flops_per_pair(spec))


def holds_all_scores(spec: Spec) -> bool:
    """Whether the reference's attention is written out, in place of PyTorch's own kernel."""
    attentions = (layer.attention for layer in spec.layers)
    return any(x.has_position_bias or x.softcap or x.kind is AttentionKind.LINEAR for x in attentions)


def _affordable_length(spec: Spec) -> int:
    per_token = _flops_per_token(spec)
    attentions = [layer.attention for layer in spec.layers]
    per_pair = _flops_per_pair(spec)
    heads = max(each.heads for each in attentions)
    by_flops = ((per_token**2 + 4 * per_pair * _MAX_FLOPS) ** 0.5 - per_token) / (2 * per_pair)
    by_scores = ((_MAX_EXPLICIT_SCORES if holds_all_scores(spec) else _MAX_SCORES) / heads) ** 0.5
    affordable = int(min(by_flops, by_scores, _MAX_LOGITS / _logits_per_token(spec)))
    if any(each.mask for each in attentions):
        affordable = min(affordable, _LONGEST_MASK)
    return min(spec.limits.sequence, max(_ALWAYS_AFFORDABLE, affordable))
