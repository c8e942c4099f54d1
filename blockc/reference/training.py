"""The reference, with an engine's inputs and outputs."""

import fnmatch
import os
from collections.abc import Iterable

import torch
from torch import Tensor

from blockc.bundle.signature import GLOBAL_MASK, PAIR_MASK, PROMPT_LENGTHS
from blockc.errors import InputError, listing
from blockc.frontend.weights import load_weights
from blockc.reference import Context, Stack, Transformer
from blockc.reference.initialization import initialise
from blockc.spec import Settings, parameter_shapes, read_spec


def trainable(
    spec: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    set: Settings = (),
    fresh: Iterable[str] = (),
) -> "Trainable":
    """The spec as an `nn.Module`, in training mode. Its saved state dict compiles with no layout.

    It starts from the spec's checkpoint if there is one, and otherwise as `training.init` says, drawing
    from PyTorch's generator.

    Args:
        spec: The YAML file.
        weights: A checkpoint file, folder or Hugging Face id, in place of `weights.source`.
        set: Overrides of spec keys, such as `{"layers": 12}`.
        fresh: Parameters to initialise though there is a checkpoint, such as `head.*` or `*.adapter.*`.
    """
    file = read_spec(spec, set, weights)
    if file.written.lora:
        cause = "a state dict cannot hold `lora` apart, and compiling it would apply the adapter again"
        raise InputError(cause, 'train adapters with peft, or pass set={"lora": None}', file.place("lora"))
    model = Trainable(file.spec)
    names = parameter_shapes(file.spec)
    new: list[str] = []
    for pattern in [fresh] if isinstance(fresh, str) else fresh:
        if not (matches := fnmatch.filter(names, pattern)):
            cause = f"`fresh` holds `{pattern}`, which matches no parameter"
            raise InputError(cause, "write names such as `head.*`")
        new += matches
    if new or file.written.weights.source is None:
        initialise(model)
    if file.written.weights.source is not None:
        with torch.no_grad():
            for name, weight in load_weights(file, fresh=new).parameters.items():
                if name not in new:
                    model.get_parameter(name).copy_(weight.load())
    return model


class _Padding:
    """Moves each row's real tokens to the left, and later restores their positions."""

    def __init__(self, name: str, mask: Tensor | None, x: Tensor) -> None:
        if mask is not None:
            if mask.dtype == torch.bool or mask.is_floating_point() or ((mask != 0) & (mask != 1)).any():
                raise InputError(f"`{name}` must hold 1 for a real token and 0 for padding", "pass integers")
            if mask.shape != x.shape[:2]:
                raise InputError(f"`{name}` has shape {list(mask.shape)}", f"it must be {list(x.shape[:2])}")
        self._real = None if mask is None or mask.all() else mask != 0
        self.lengths = None if self._real is None else self._real.sum(dim=1)

    def compact(self, x: Tensor) -> Tensor:
        if self._real is None:
            return x
        moved = torch.zeros_like(x)
        moved[self._real.sort(dim=1, descending=True).values] = x[self._real]
        return moved

    def restore(self, x: Tensor) -> Tensor:
        if self._real is None:
            return x
        if x.ndim == 2:
            return x * self._real.any(dim=1, keepdim=True)
        restored = torch.zeros_like(x)
        restored[self._real] = x[self._real.sort(dim=1, descending=True).values]
        return restored


class Trainable(Transformer):
    def forward(
        self,
        first: Tensor | None = None,
        /,
        *,
        token_type_ids: Tensor | None = None,
        attn_mask: Tensor | None = None,
        global_attention_mask: Tensor | None = None,
        prompt_lengths: Tensor | None = None,
        **inputs: Tensor,
    ) -> dict[str, Tensor]:
        """Takes and returns what `Engine.run` does, under the same padding rule, and any `router_logits`."""
        spec = self.spec
        if first is not None:
            inputs[(spec.encoder or spec).main_input] = first
        optional = {
            "token_type_ids": token_type_ids,
            PAIR_MASK: attn_mask,
            GLOBAL_MASK: global_attention_mask,
            PROMPT_LENGTHS: prompt_lengths,
        }
        self._check_names([*inputs, *(name for name, x in optional.items() if x is not None)])
        padding = _Padding(spec.main_mask, inputs.get(spec.main_mask), inputs[spec.main_input])
        x = padding.compact(inputs[spec.main_input])
        context = Context(padding.lengths, ids=x, prompt_lengths=prompt_lengths)
        if spec.patches and x.shape[1:] != (wanted := (spec.patches.channels, *spec.patches.image)):
            cause = f"`pixel_values` has shape {list(x.shape)}"
            raise InputError(cause, f"each image must be {list(wanted)}")
        if spec.memory_input_and_mask:
            memory_name, mask_name = spec.memory_input_and_mask
            memory_padding = _Padding(mask_name, inputs.get(mask_name), inputs[memory_name])
            context.memory = memory_padding.compact(inputs[memory_name])
            context.memory_lengths = memory_padding.lengths
            if isinstance(self.encoder, Stack):
                context.memory = self.encoder.states(context.memory, Context(memory_padding.lengths))
        if token_type_ids is not None:
            context.token_type_ids = padding.compact(token_type_ids)
        if global_attention_mask is not None:
            context.global_attention_mask = padding.compact(global_attention_mask)
        elif spec.first_token_is_global:
            is_first = torch.arange(x.shape[1], device=x.device) == 0
            context.global_attention_mask = is_first.expand(x.shape[:2])
        if attn_mask is not None:
            if not (attn_mask.dtype == torch.bool or attn_mask.is_floating_point()):
                raise InputError(f"`{PAIR_MASK}` holds integers", "pass True to hide a key, or floats to add")
            bias = torch.where(attn_mask, -torch.inf, 0.0) if attn_mask.dtype == torch.bool else attn_mask
            context.attn_mask = padding.compact(padding.compact(bias.expand(len(x), -1, -1)).mT).mT
        outputs: dict[str, Tensor] = self.head(self.states(x, context), context)
        if context.router_logits:
            outputs["router_logits"] = torch.cat(list(context.router_logits.values()), dim=-1)
        return {name: padding.restore(output) for name, output in outputs.items()}

    def _check_names(self, given: list[str]) -> None:
        spec = self.spec
        memory = spec.memory_input_and_mask or ()
        required = [spec.main_input, *memory[:1]]
        optional = {
            spec.main_mask: not spec.patches,
            "token_type_ids": spec.embeddings and spec.embeddings.token_types,
            PAIR_MASK: any(layer.attention.mask for layer in spec.layers),
            GLOBAL_MASK: spec.limits.global_tokens,
            PROMPT_LENGTHS: spec.head and spec.head.skips_prompt,
        }
        known = [*required, *memory[1:], *(name for name in optional if optional[name])]
        if unknown := [name for name in given if name not in known]:
            raise InputError(f"this model has no input `{unknown[0]}`", f"it takes {listing(known)}")
        if missing := [name for name in required if name not in given]:
            remedy = f"pass it by name: model({missing[0]}=...)"
            raise InputError(f"the input `{missing[0]}` is missing", remedy)
