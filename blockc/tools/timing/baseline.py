"""The PyTorch reference as a timing baseline. Its weights are random, which does not change its speed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from blockc.backends.runner import Tensors
from blockc.bundle.signature import GLOBAL_MASK, PAIR_MASK
from blockc.reference import Context, Transformer
from blockc.spec import Spec


@contextmanager
def reference_call(spec: Spec, inputs: Tensors, threads: int) -> Iterator[Callable[[], object]]:
    tensors = {name: torch.tensor(x) for name, x in inputs.items()}
    before = torch.get_num_threads()
    with torch.random.fork_rng(devices=[]):
        model = Transformer(spec).eval()

    @torch.inference_mode()
    def call() -> object:
        context = Context(
            token_type_ids=tensors.get("token_type_ids"),
            attn_mask=tensors.get(PAIR_MASK),
            global_attention_mask=tensors.get(GLOBAL_MASK),
        )
        if names := spec.memory_input_and_mask:
            memory = tensors[names[0]]
            context.memory = model.encoder.states(memory, Context()) if model.encoder else memory
        states = model.states(tensors[spec.main_input], context)
        # Like the engine, a decoder gives the last token's logits only.
        return model.head(states[:, -1:] if spec.generates else states, context)

    torch.set_num_threads(threads)
    try:
        yield call
    finally:
        torch.set_num_threads(before)
