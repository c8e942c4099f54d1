"""Random valid specs that draw on every key."""

import random

from blockc.spec.model import Activation


def random_spec(seed, layers=None):
    draw = random.Random(seed)
    width = draw.choice([8, 15, 24, 32, 42, 64, 96])
    layers = layers or draw.randint(1, 4)
    sequence = draw.choice([1, 5, 33, 70, 70, 150])

    def maybe(**choices):
        return {key: draw.choice(values) for key, values in choices.items() if draw.random() < 0.6}

    def block():
        sized = draw.random() < 0.3
        heads = draw.choice([n for n in range(1, 9) if sized or width % n == 0])
        attention = {
            "heads": heads,
            "kv_heads": draw.choice([n for n in range(1, heads + 1) if heads % n == 0]),
            "head_size": draw.choice([3, 8, 16, 20]) if sized else None,
        }
        attention |= maybe(
            causal=[True, False], bias=[True, False], window=[None, 1, 4, 20], scale=[None, 0.5]
        )
        ffn = {"activation": draw.choice(list(Activation)).value, **maybe(bias=[True, False])}
        ffn |= draw.choice([{"ratio": draw.choice([1, 2.75, 4])}, {"hidden": draw.randint(1, 99)}])
        norm = maybe(kind=["layer", "rms"], placement=["pre", "post"], eps=[1e-12, 1e-6, 1e-2], bias=[False])
        return {"attention": attention, "ffn": ffn, "norm": norm}

    spec = {"width": width, "layers": layers, "block": block()}
    spec["limits"] = {"batch": draw.choice([1, 3, 32]), "sequence": sequence}
    if draw.random() < 0.5:
        spec["embeddings"] = {
            "vocab": draw.randint(2, 99),
            **maybe(token_types=[1, 3], norm=[True], scale=[7.5]),
        }
    return spec | maybe(
        overrides=[[{"layers": draw.choice([0, [-1], "::2"]), **block()}]],
        positions=[{"kind": "learned", "size": sequence + draw.randint(0, 3)}],
        final_norm=[True, {"kind": "rms", "eps": 1e-3}],
        head=[{"kind": "pooling", **maybe(pool=["mean", "first", "last"], normalize=[True])}],
        weights=[{"seed": seed}],
    )
