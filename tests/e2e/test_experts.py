"""Mixtures of experts: steering, near-ties, coverage, and what each target does."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

import blockc
from blockc import CheckError
from blockc.frontend.weights.tensors import Scaled
from blockc.ir import ops
from blockc.onnx import experts
from blockc.runtime.replay import replay
from tests.support import (
    assert_close,
    imported,
    on_this_cpu,
    published,
    randomised,
    saved,
    states,
)


def mixture(activation="swiglu", **experts):
    ffn = {"activation": activation, "hidden": 16, "experts": {"count": 4} | experts}
    return {"layers": 1, "block": {"ffn": ffn, "norm": {"kind": "rms"}}}


def with_router(spec, edit):
    """A checkpoint in which attention is silent, so that the router reads the normed input."""
    state = randomised(blockc.trainable(spec)).state_dict()
    for name in ("attention.output.weight", "attention.output.bias"):
        state[f"layers.0.{name}"].zero_()
    state["layers.0.ffn.norm.weight"].fill_(1)
    edit(state["layers.0.ffn.router.weight"])
    return state


def by_formula(state, x, chosen, renormalize=True):
    def linear(name, x):
        return functional.linear(
            x, *(state[f"layers.0.ffn.{name}.{part}"].double() for part in ("weight", "bias"))
        )

    x = torch.tensor(x).double()
    normed = functional.rms_norm(x, [32], eps=1e-5) * state["layers.0.ffn.norm.weight"]
    shares = (normed @ state["layers.0.ffn.router.weight"].double().T).softmax(-1)[chosen]
    for expert, share in zip(chosen, shares / shares.sum() if renormalize else shares, strict=True):
        gate, up = (linear(f"experts.{expert}.{name}", normed) for name in ("gate", "up"))
        x = x + share * linear(f"experts.{expert}.down", functional.silu(gate) * up)
    return x


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("gain", [1, 200], ids=["usual", "large gates"])
def test_tokens_steered_to_each_expert_and_all_to_one_pair(write_spec, options, renormalize, gain):
    spec = write_spec(**mixture(renormalize=renormalize))
    state = with_router(spec, lambda router: router.copy_(torch.eye(4, 32) / gain))
    state["layers.0.ffn.norm.weight"].fill_(gain)
    engine = blockc.load(blockc.compile(spec, weights=saved(state), **options))
    for pairs in (
        [[first, second] for first in range(4) for second in range(4) if first != second],
        [[3, 1]] * 9,
    ):
        x = states(1, len(pairs), 32).clip(-1, 1)
        np.put_along_axis(x[0], np.array(pairs), [3, 2], axis=1)
        found = engine.run(hidden_states=x)
        assert found["expert_ids"][0].tolist() == pairs
        for token, result, pair in zip(x[0], found["last_hidden_state"][0], pairs, strict=True):
            assert_close(result, by_formula(state, token, pair, renormalize))


def twins(router):
    """Experts 1 and 2 score alike, to within rounding."""
    router[2] = router[1] + 3e-8 * torch.randn(32)


@pytest.mark.parametrize(
    "target", [{"target": "cpu"}, {"target": "onnx"}, {"target": "cuda", "dtype": "bf16"}]
)
def test_a_near_tie_raises_no_false_alarm(write_spec, target):
    spec = write_spec(**mixture())
    bundle = blockc.compile(spec, weights=saved(with_router(spec, twins)), **target)
    assert replay(on_this_cpu(bundle).run, bundle, everything=True)["last_hidden_state"].passed


def test_the_other_side_of_a_near_tie_passes_and_a_wrong_router_does_not(write_spec, plant):
    spec = write_spec(**mixture())
    source = saved(with_router(spec, twins))
    first = blockc.compile(spec, "first", weights=source)

    def tilted(amount):
        class Tilted(Scaled):
            def load(self):
                return self.source.load() * torch.tensor([1, 1, 1 + self.factor, 1])[:, None]

        def rewrite(node, _):
            is_mixture = isinstance(node.op, ops.MoE)
            return (
                replace(node.op, router=ops.Linear(Tilted(node.op.router.weight, amount), None))
                if is_mixture
                else node.op
            )

        plant("layers.0.ffn", rewrite)
        return blockc.load(blockc.compile(spec, "second", weights=source))

    other, x = tilted(2e-7), states(1, 48, 32)
    choices = [np.sort(engine.run(hidden_states=x)["expert_ids"]) for engine in (blockc.load(first), other)]
    assert (choices[0] != choices[1]).any()
    assert replay(other.run, first, everything=True)["last_hidden_state"].passed
    with pytest.raises(CheckError, match=r"first stage that is wrong is `layers\.0\.ffn`"):
        tilted(1e-3)


def test_a_wrong_choice_fails_though_the_reference_follows_it(write_spec, monkeypatch):
    honest, route = blockc.compile(write_spec(**mixture(top_k=1)), "honest"), experts._Routing.__init__

    def worst_first(self, to, op, x):  # with one expert the weight is 1, so only the choice is wrong
        route(self, to, replace(op, router=ops.Linear(Scaled(op.router.weight, -1), None)), x)

    monkeypatch.setattr(experts._Routing, "__init__", worst_first)
    with pytest.raises(CheckError, match="`expert_ids` differs") as caught:
        blockc.compile(write_spec(**mixture(top_k=1)))
    assert "`last_hidden_state` differs" not in str(caught.value)
    assert "first stage that is wrong is `layers.0.ffn.router`" in str(caught.value)

    def rerouted(**inputs):
        outputs = blockc.load(honest).run(**inputs)
        return outputs | {"expert_ids": 3 - outputs["expert_ids"]}

    with pytest.raises(CheckError, match="picks a wrong expert"):
        replay(rerouted, honest, everything=False)


def test_a_fault_in_one_expert_is_found_beside_a_near_tie(write_spec, plant):
    def rewrite(node, _):
        if not isinstance(node.op, ops.MoE):
            return node.op
        first, second, third, last = node.op.experts
        return replace(node.op, experts=(first, second, replace(third, down=second.down), last))

    spec = write_spec(**mixture())
    plant("layers.0.ffn", rewrite)
    with pytest.raises(CheckError, match=r"first stage that is wrong is `layers\.0\.ffn`"):
        blockc.compile(spec, weights=saved(with_router(spec, twins)))


def test_the_summary_names_an_expert_that_no_probe_reached(write_spec):
    def hidden_between_two(router):
        router[1], router[2], router[3] = -router[0], 0, torch.randn(32)

    spec = write_spec(**mixture(top_k=1))
    assert "the probes reached 4 of 4" in blockc.compile(spec).summary()
    summary = blockc.compile(spec, weights=saved(with_router(spec, hidden_between_two))).summary()
    assert "reached 3 of 4; NOT CHECKED: layers.0.ffn.experts.2" in summary


@pytest.mark.parametrize(
    ("options", "activation", "words"),
    [
        ({"target": "cpu"}, "swiglu", "experts 1/1 (MoE)"),
        ({"target": "cpu"}, "gelu_tanh", "experts 1/1 (MoE)"),
        (
            {"target": "cpu"},
            "gelu",
            "(sparse: each expert gathers its own tokens; MoE: has no such activation)",
        ),
        ({"target": "onnx"}, "relu", "experts 0/1 (sparse"),
        ({"target": "cuda"}, "swiglu", "experts 1/1 (MoE)"),
        ({"target": "cuda", "dtype": "bf16"}, "swiglu", "experts 0/1 (sparse"),
        ({"target": "tensorrt", "graph_only": True}, "swiglu", "experts 0/1 (DENSE: every expert runs"),
        ({"fuse": False}, "geglu", "experts 0/1 (DENSE: every expert runs"),
    ],
)
def test_the_report_says_where_experts_are_dense(write_spec, options, activation, words):
    assert words in blockc.compile(write_spec(**mixture(activation)), **options).summary()


@torch.no_grad()
def test_mixtral_as_transformers_holds_it_in_memory():
    model = published("mixtral", intermediate_size=40, num_key_value_heads=2, num_local_experts=3)
    save_file(model.state_dict(), "model/model.safetensors")
    assert "model.layers.0.mlp.experts.gate_up_proj" in model.state_dict()
    ids = torch.randint(50, (2, 20))
    assert_close(imported(against=model).run(input_ids=ids)["logits"], model(ids).logits)
    with pytest.raises(CheckError, match=r"they match with `block\.ffn\.experts\.top_k: 2`"):
        imported(against=model, set={"block.ffn.experts.top_k": 1})


def test_against_is_inconclusive_if_every_row_holds_a_near_tie(write_spec):
    spec = write_spec(**mixture())
    state, model = with_router(spec, lambda router: router.copy_(router[0].clone())), blockc.trainable(spec)
    model.load_state_dict(
        state
        | {"layers.0.ffn.router.weight": state["layers.0.ffn.router.weight"] + 1e-7 * torch.randn(4, 32)}
    )
    with pytest.raises(CheckError, match="inconclusive: every row holds a near-tie"):
        blockc.compile(spec, weights=saved(state), against=model)
