"""Random valid specs that draw on every key."""

import copy
import random

from blockc.kinds import Nonlinearity
from blockc.spec.model import Activation, HeadKind, Placement


def _basic_spec(seed, layers=None):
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


def _with_variants(seed, layers):
    """Each variant of the catalogue appears wherever it combines with the rest."""
    spec, draw = _basic_spec(seed, layers), random.Random(-seed - 1)
    generates, encoding = seed % 3 == 2, spec.get("positions", {}).get("kind")

    if seed % 4 == 0:
        return spec

    def vary(stack, is_encoder):
        is_plain = stack.get("positions", {}).get("kind") != "alibi"
        for block in (stack["block"], *stack.get("overrides", [])):
            attention, ffn = block["attention"], block["ffn"]
            kinds = ["none", "window", *["linear"] * is_plain]
            kinds += [] if generates and not is_encoder else ["sparse"]
            kinds += [] if generates or is_encoder or "patches" in stack else ["mask", "global"]
            sparse = {"size": draw.choice([1, 4, 7]), "seed": seed}
            sparse |= {f"{name}_blocks": draw.randint(0, 2) for name in ("window", "global", "random")}
            attention |= {"kind": "softmax", "mask": False, "sparse": None, "global_tokens": None}
            attention |= {
                "none": {},
                "window": {"window": draw.choice([2, 9, 40])},
                "linear": {"kind": "linear", "window": None, "scale": None, "softcap": None},
                "sparse": {"sparse": sparse, "window": None, "causal": False},
                "mask": {"mask": True},
                "global": {"global_tokens": {"separate": draw.random() < 0.5}, "window": 5, "causal": False},
            }[draw.choice(kinds)]
            if draw.random() < 0.35 and not is_encoder:
                count = draw.randint(2, 6)
                ffn["experts"] = {
                    "count": count,
                    "top_k": draw.randint(1, count),
                    "renormalize": draw.random() < 0.5,
                }
            if draw.random() < 0.3:
                ffn["adapter"] = {"size": 3, "placement": draw.choice(["serial", "parallel"]), "scale": 0.5}
        return stack

    extra = draw.choice(["none", "none", "memory", "encoder", "patches"])
    if extra == "patches" and not generates and encoding != "learned":
        del spec["limits"]["sequence"]
        spec.pop("embeddings", None)
        spec["patches"] = {"size": 2, "image": [6, 14], "channels": 2, "class_token": draw.random() < 0.5}
    elif extra in ("memory", "encoder"):
        spec["block"]["cross_attention"] = {
            "heads": 2,
            "kv_heads": draw.randint(1, 2),
            "head_size": draw.choice([4, 16]),
        }
        spec["limits"]["memory"] = draw.choice([1, 12, 70])
        for block in (spec["block"], *spec.get("overrides", [])):
            block["norm"]["placement"] = (
                block["norm"]["placement"].replace("parallel_shared", "deepnorm").replace("parallel", "post")
            )
        if generates or extra == "encoder":
            spec.get("embeddings", {}).pop("token_types", None)
            encoder = {
                "layers": draw.randint(1, 2),
                "block": copy.deepcopy(spec["block"]),
                "final_norm": True,
            }
            del encoder["block"]["cross_attention"]
            encoder["block"]["attention"]["causal"] = False
            if "embeddings" in spec:
                encoder |= {"embeddings": dict(spec["embeddings"]), "tied": draw.random() < 0.5}
                spec["embeddings"]["start"] = [1]
            spec["encoder"] = vary(encoder | {"positions": {"kind": "alibi"}} if seed % 2 else encoder, True)
    if draw.random() < 0.3:
        adapters = {"a": {"rank": 2}, "b": {"targets": ["key", "output"]}}
        spec["lora"] = draw.choice(
            [{"mode": "switchable", "adapters": adapters}] * 2 + [{"adapters": {"a": {}}}]
        )
    return vary(spec, False)


def random_spec(seed, layers=None):
    spec, draw = _with_variants(seed, layers), random.Random(f"parts {seed}")
    if draw.random() < 0.3:
        return spec
    is_switchable = spec.get("lora", {}).get("mode") == "switchable"
    for stack in filter(None, (spec, spec.get("encoder"))):
        _draw_layer_parts(stack, draw, is_switchable)
    if "patches" in spec:
        _draw_image_parts(spec, draw)
    elif "embeddings" in spec and "encoder" not in spec and draw.random() < 0.4:
        spec["embeddings"]["width"] = 6
    _draw_head_parts(spec, draw)
    return spec


def _draw_layer_parts(stack, draw, is_switchable):
    blocks = [stack["block"], *stack.get("overrides", [])]
    has_scores = all(block["attention"].get("kind") != "linear" for block in blocks)
    sees_both_sides = not any(block["attention"].get("causal") for block in blocks)
    if has_scores and stack.get("positions", {}).get("kind") != "alibi":
        if sees_both_sides and not is_switchable and draw.random() < 0.4:
            stack["block"]["attention"]["disentangled"] = {
                "distance": draw.choice([6, 40]),
                "buckets": draw.choice([None, 8]),
                "terms": draw.choice(["both", "both", "c2p", "p2c"]),
                "norm": len(blocks) == 1,
                "separate": draw.random() < 0.5,
            }
        elif draw.random() < 0.6:
            table = {
                "buckets": draw.choice([4, 9]),
                "distance": draw.choice([6, 40]),
                "shared": len(blocks) == 1,
            }
            stack["block"]["attention"]["relative_bias"] = table
    if sees_both_sides and draw.random() < 0.2:
        blocks[-1]["convolution"] = {"size": draw.choice([1, 3, 5]), "activation": "gelu"}
    for block in blocks:
        block["layer_scale"] = draw.random() < 0.4
        block["ffn"] |= {"bias": "down"} if draw.random() < 0.2 else {}
    if len(blocks) > 1 and draw.random() < 0.5:
        blocks[1]["ffn"]["experts"] = None


def _draw_image_parts(spec, draw):
    patches = spec["patches"]
    patches |= {"registers": draw.choice([0, 3]), "positioned": draw.choice(["patches", "class", "all"])}
    patches |= {"bias": draw.random() < 0.5, "norm": draw.random() < 0.5}
    if "positions" not in spec:
        leading = {
            "patches": 0,
            "class": patches["class_token"],
            "all": patches["class_token"] + patches["registers"],
        }
        resize = draw.choice(["bicubic", "bicubic_antialiased"])
        spec["positions"] = {"kind": "learned", "size": 16 + leading[patches["positioned"]], "resize": resize}


def _draw_head_parts(spec, draw):
    tokens, head = spec.get("embeddings"), spec.get("head", {})
    chain = [
        {
            "size": draw.choice([None, 5, 40]),
            "activation": draw.choice([None, "gelu"]),
            "residual": draw.random() < 0.5,
            "norm": draw.random() < 0.5,
        }
        for _ in range(draw.randint(0, 3))
    ]
    if head.get("kind") != "language_model" and draw.random() < 0.35:
        kinds = ["masked_language_model", "splade", "yes_no"] if tokens else []
        head = spec["head"] = {"kind": draw.choice(["question_answering", *kinds])}
    if head.get("kind") == "yes_no":
        head |= {"yes_token": 1, "no_token": draw.choice([None, 0]), "softcap": draw.choice([None, 3.0])}
    if head and HeadKind(head["kind"]).spans_the_vocabulary:
        head |= {"scale": draw.choice([1, 0.3]), "tied": draw.random() < 0.5}
        chain += [{"size": tokens.get("width", spec["width"])}] if chain or "width" in tokens else []
    if "pool" in head:
        pools = ["patch_mean"] if "patches" in spec else ["end_token", "highest_id"] if tokens else []
        head |= {"pool": draw.choice([head["pool"], "max", *pools]), "input_norm": draw.random() < 0.3}
        head |= {"end_token": 1} if head["pool"] == "end_token" else {}
        if head["pool"] in ("mean", "max", "first") and "patches" not in spec:
            head["include_prompt"] = draw.random() < 0.4
        head |= {"dimensions": 3} if head["kind"] == "pooling" and draw.random() < 0.4 else {}
    if head and chain:
        head["dense"] = chain
