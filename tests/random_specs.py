"""Random valid specs that draw on every key."""

import random

from blockc.spec.model import Activation, Nonlinearity, Placement


def random_spec(seed, layers=None):
    draw = random.Random(seed)
    width = draw.choice([8, 15, 24, 32, 42, 64, 96])
    layers = layers or draw.randint(1, 4)
    sequence = draw.choice([1, 5, 33, 70, 70, 150])
    generates = seed % 3 == 2
    encoding = draw.choice(
        [None, "learned", "rotary", "rotary", "alibi", "learned" if width % 2 else "sinusoidal"]
    )

    def maybe(chance=0.6, /, **choices):
        return {key: draw.choice(values) for key, values in choices.items() if draw.random() < chance}

    def block():
        sized = encoding == "rotary" or draw.random() < 0.3
        heads = draw.choice([n for n in range(1, 9) if sized or width % n == 0])
        sizes = [4, 8, 16, 20, 32] if encoding == "rotary" else [3, 8, 16, 20]
        attention = {
            "heads": heads,
            "kv_heads": draw.choice([n for n in range(1, heads + 1) if heads % n == 0]),
            "head_size": draw.choice(sizes) if sized else None,
        }
        attention |= maybe(
            causal=[True, False], bias=[True, False, "qkv"], window=[None, 1, 4, 20], scale=[None, 0.5]
        )
        attention |= maybe(0.2, qk_norm=[True], softcap=[2.0]) | ({"causal": True} if generates else {})
        ffn = {"activation": draw.choice(list(Activation)).value, **maybe(bias=[True, False])}
        ffn |= draw.choice([{"ratio": draw.choice([1, 2.75, 4])}, {"hidden": draw.randint(1, 99)}])
        norm = maybe(kind=["layer", "rms"], eps=[1e-12, 1e-6, 1e-2], bias=[False])
        norm["placement"] = draw.choice(["pre", "post", *(each.value for each in Placement)])
        attention["input_norm"] = norm["placement"] != "pre" or draw.random() < 0.8
        return {"attention": attention, "ffn": ffn, "norm": norm}

    def waves():
        return maybe(base=[50, 1e6], pairs=["halves", "interleaved"])

    def rotary():
        scalings = [{"kind": kind, "factor": 4, "original": 32} for kind in ("llama3", "yarn")]
        return waves() | maybe(0.4, fraction=[0.5], scaling=[{"kind": "linear", "factor": 2}, *scalings])

    def head():
        activation = draw.choice(list(Nonlinearity)).value
        dense = maybe(0.4, dense=[{"activation": activation, **maybe(bias=[False], norm=[True])}])
        if generates:
            return {"kind": "language_model", **dense, **maybe(0.4, tied=[True], bias=[True], softcap=[3.0])}
        pool, labels = {"pool": draw.choice(["mean", "first", "last"])}, {"labels": draw.choice([2, 7])}
        return dense | draw.choice(
            [
                {"kind": "pooling", **pool, **maybe(normalize=[True])},
                {"kind": "sequence_classification", **pool, **labels, **maybe(bias=[False])},
                {"kind": "token_classification", **labels},
            ]
        )

    spec = {"width": width, "layers": layers, "block": block()}
    spec["limits"] = {"batch": draw.choice([1, 3, 32]), "sequence": sequence}
    if generates or draw.random() < 0.5:
        spec["embeddings"] = {"vocab": draw.randint(2, 99), **maybe(norm=[True], scale=[7.5])}
        spec["embeddings"] |= {} if generates else maybe(token_types=[1, 3])
    if encoding:
        learned = {"size": sequence + draw.randint(2, 4), **maybe(offset=[2])}
        keys = {"learned": learned, "rotary": rotary(), "sinusoidal": waves(), "alibi": {}}
        spec["positions"] = {"kind": encoding, **keys[encoding]}
    changes = block() | ({"positions": rotary()} if encoding == "rotary" else {})
    return (
        spec
        | maybe(1 if generates else 0.6, head=[head()])
        | maybe(
            overrides=[[{"layers": draw.choice([0, [-1], "::2"]), **changes}]],
            final_norm=[True, {"kind": "rms", "eps": 1e-3}],
            weights=[{"seed": seed}],
        )
    )
