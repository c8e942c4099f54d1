"""The `Engine`: a loaded bundle."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike

from blockc.backends import backend_of
from blockc.backends.cuda.dlpack import DeviceArray, is_on_gpu
from blockc.backends.forks import never_free_in_a_child
from blockc.backends.runner import DEVICE_PASSES, EntryRunner
from blockc.bundle.folder import CHAT_TEMPLATE, Bundle
from blockc.bundle.signature import ADAPTER_IDS, DECODE, ENCODE, FORWARD, SEQUENCE
from blockc.devices import CPU, CUDA
from blockc.errors import InputError, MachineError, reporting_lack_of_memory, suggest
from blockc.runtime.arguments import adapter_ids, each, encodable, require_finite, token_ids, whole_number
from blockc.runtime.batching import plan_calls
from blockc.runtime.cache import Cache
from blockc.runtime.chat import Variables
from blockc.runtime.decoder import Decoder
from blockc.runtime.embeddings import checked_dimensions, first_channels
from blockc.runtime.generation import Generation, Token, source_ids
from blockc.runtime.inputs import prepare_inputs
from blockc.runtime.packing import Packer, Rows, in_order, select
from blockc.runtime.samples import sample_inputs
from blockc.runtime.sampling import Sampling, SamplingOptions
from blockc.runtime.spans import Span, find_answer, find_entities
from blockc.runtime.text import Encoded, Tokenizer, padded, padded_offsets, require_tokenizer

Texts = Sequence[str | Sequence[str]]
Adapters = str | Sequence[str | None] | None
Prompts = Sequence[str | ArrayLike | Sequence[Mapping[str, Any]]]

SCORES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda logits: logits,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "tanh": np.tanh,
}


_WARM_UP_STEPS = 8


class Engine:
    """Made by `blockc.load`. It keeps no state between calls, so threads can share one."""

    def __init__(self, bundle: Bundle, runners: Mapping[str, EntryRunner]) -> None:
        """`runners` has one for each of the manifest's entries."""
        manifest = bundle.manifest
        self.bundle = bundle
        self.signature = signature = manifest.signature
        self.labels = manifest.labels
        self.tokenizer = None
        if manifest.text:
            self.tokenizer = Tokenizer(bundle.path, manifest.text, signature, CHAT_TEMPLATE in manifest.files)
        self._process = os.getpid()
        backend = backend_of(manifest.target)
        buckets = backend.buckets(manifest)
        self._groups_rows = manifest.device == CPU and backend.pads_rows and not manifest.decoding
        packers = {
            name: Packer(runners[name], manifest.entries[name], signature, buckets)
            for name in runners.keys() - {DECODE}
        }
        model = (
            Decoder(runners[DECODE], packers.get(ENCODE), manifest) if manifest.decoding else packers[FORWARD]
        )
        self.device = model.runner.device
        self._model: Packer | Decoder | None = model
        for runner in runners.values() if manifest.device == CUDA else ():
            never_free_in_a_child(runner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "an engine cannot be pickled or copied, since it holds a runtime's threads and memory",
            f"pass the bundle's path, {str(self.bundle.path)!r}, and call `blockc.load` in the other process",
        )

    def close(self) -> None:
        """Release the weights, threads and device memory, once no call or cache uses them."""
        self._model = None

    @reporting_lack_of_memory
    def warm_up(self, batch: int | None = None, length: int | None = None) -> None:
        """Run calls up to this size, so that no request pays for first allocations or a CUDA graph.

        Args:
            batch: The most rows. Default: `limits.batch`, or for a decoder 1.
            length: The most tokens in a row. Default: 128, or as many as fit.
        """
        manifest = self.bundle.manifest
        signature = self.signature
        default = 1 if manifest.decoding else signature.max_batch
        most = default if batch is None else whole_number("batch", batch)
        generates = manifest.decoding is not None and signature.max_sequence > 1
        largest = sample_inputs(signature, most, length, generates)
        for _ in range(DEVICE_PASSES if manifest.device == CUDA else 1):
            for rows in sorted({1, most}):
                inputs = select(largest, slice(rows))
                if manifest.decoding:
                    room = signature.max_sequence + 1 - len(signature.decoder_start or inputs["input_ids"][0])
                    self.generate(inputs["input_ids"].tolist(), min(room, _WARM_UP_STEPS), ignore_eos=True)
                else:
                    self.run(outputs=None, **inputs)

    @property
    def model(self) -> Packer | Decoder:
        """The entries as one function of padded batches. It trusts its inputs."""
        if (model := self._model) is None:
            raise InputError("this engine is closed", "load the bundle again")
        if os.getpid() != self._process and self.bundle.manifest.device == CUDA:
            cause = "CUDA does not work in a process that was forked after this engine was loaded"
            raise MachineError(cause, "load it in each worker, or start the workers with `spawn`")
        return model

    @property
    def decoder(self) -> Decoder:
        if not isinstance(model := self.model, Decoder):
            raise InputError("this model does not generate", "that takes `head.kind: language_model`")
        return model

    @reporting_lack_of_memory
    def run(
        self, *, outputs: Sequence[str] | None = None, **inputs: ArrayLike | Adapters
    ) -> dict[str, np.ndarray]:
        """Compute the outputs, as float32 arrays by name.

        Each row gives what it would give alone and unpadded, and padded positions come out as zeros.
        Mark padding with `attention_mask` (0 is padding) or `key_padding_mask` (True is padding).
        `adapter` names a switchable LoRA adapter: one for all rows, or one or None for each.
        `outputs` names the ones to return, which can spare work. Default: all.

        Raises:
            InputError: An input is unknown, missing, misshapen, too long or out of range.
            CheckError: The input overflows an fp16 engine.
        """
        model = self.model
        names = self.output_names(outputs)
        tensors = self._prepare(model, inputs)
        calls = self._calls(tensors)
        results = model.run(tensors, names, calls) if calls else self._empty(tensors, names)
        require_finite(self.bundle.manifest.dtype, results)
        return results

    @reporting_lack_of_memory
    def tokenize(
        self, texts: Texts, *, prompt: str | None = None, truncate: bool = False, offsets: bool = False
    ) -> dict[str, np.ndarray]:
        """The inputs of `run` for strings or pairs of them, padded on the right.

        Args:
            offsets: Add two arrays that are no inputs. `offset_mapping` has each token's start and end in its
                text. `sequence_ids` says which text of a pair that is, and is -1 for any other token.
        """
        tokenizer = require_tokenizer(self.tokenizer)
        encodings = tokenizer.encode(texts, prompt, truncate, offsets=offsets)
        inputs = padded(self.signature, encodings)
        return inputs | (padded_offsets(encodings, inputs["input_ids"].shape[1]) if offsets else {})

    def decode(self, ids: ArrayLike) -> str:
        """The text of one row of ids, special tokens included."""
        tokenizer = require_tokenizer(self.tokenizer)
        vocab = self.signature.inputs[self.signature.mains[SEQUENCE]].below
        return tokenizer.decode(token_ids("ids", ids, vocab or 0).tolist(), special=True)

    @reporting_lack_of_memory
    def embed(
        self,
        texts: Texts,
        *,
        prompt: str | None = None,
        truncate: bool = False,
        dimensions: int | None = None,
        adapter: Adapters = None,
    ) -> np.ndarray:
        """The [texts, width] sentence embeddings.

        Args:
            prompt: The name of one of the model's prompts, or "" for none. Default: the model's default.
            truncate: Cut a text that is too long, as the model's tokenizer does. Without it, that is refused.
            dimensions: Keep only the first channels, normalised again if the model normalises.
        """
        if "sentence_embedding" not in self.signature.outputs:
            raise InputError("this model makes no embeddings", "compile it with `head.kind: pooling`")
        manifest = self.bundle.manifest
        count = checked_dimensions(manifest, dimensions)
        return first_channels(
            manifest, self._per_text("sentence_embedding", texts, prompt, truncate, adapter), count
        )

    @reporting_lack_of_memory
    def score(
        self, pairs: Texts, *, prompt: str | None = None, truncate: bool = False, adapter: Adapters = None
    ) -> np.ndarray:
        """A classifier's scores for pairs or single texts: [pairs] with one label, else [pairs, labels]."""
        if "logits" not in self.signature.outputs or self.signature.outputs["logits"].per_token:
            raise InputError(
                "this model does not score texts", "that takes `head.kind: sequence_classification`"
            )
        if isinstance(pairs, tuple) and len(pairs) == 2 and isinstance(pairs[0], str):
            remedy = "for one pair write [(first, second)], and for two texts [first, second]"
            raise InputError("`pairs` could be one pair or two texts", remedy)
        scores = SCORES[self.bundle.manifest.score](
            self._per_text("logits", pairs, prompt, truncate, adapter)
        )
        return scores[:, 0] if scores.shape[1] == 1 else scores

    @reporting_lack_of_memory
    def entities(
        self, texts: Sequence[str], *, truncate: bool = False, adapter: Adapters = None
    ) -> list[list[Span]]:
        """A token classifier's spans in each text, as from transformers' `aggregation_strategy="first"`."""
        self._require_head("token_classification", "label tokens")
        given = [encodable(f"texts[{row}]", x) for row, x in enumerate(each("texts", texts, '["a text"]'))]
        tokenizer = require_tokenizer(self.tokenizer)
        encodings = tokenizer.encode(given, None, truncate, offsets=True)
        labels = self.labels or [
            f"LABEL_{at}" for at in range(int(self.signature.outputs["logits"].shape[-1]))
        ]
        found = {
            row: find_entities(tokenizer, labels, given[row], encodings[row], logits)
            for rows, batch in self._in_batches("logits", encodings, adapter)
            for row, logits in zip(rows, batch, strict=True)
        }
        return [found[row] for row in range(len(given))]

    @reporting_lack_of_memory
    def answer(
        self,
        pairs: Sequence[Sequence[str]],
        *,
        max_tokens: int = 30,
        truncate: bool = False,
        adapter: Adapters = None,
    ) -> list[Span | None]:
        """For each question and passage, the passage's likeliest span, or None if the passage is empty."""
        self._require_head("question_answering", "answer questions")
        given = each("pairs", pairs, '[("a question", "a passage")]')
        if any(isinstance(pair, str) for pair in given):
            raise InputError("`pairs` holds a single text", 'write [("a question", "a passage")]')
        longest = min(whole_number("max_tokens", max_tokens), self.signature.max_sequence)
        encodings = require_tokenizer(self.tokenizer).encode(given, None, truncate, "pairs", offsets=True)
        found = {
            row: find_answer(given[row][1], encodings[row], logits, longest)
            for rows, batch in self._in_batches("logits", encodings, adapter)
            for row, logits in zip(rows, batch, strict=True)
        }
        return [found[row] for row in range(len(given))]

    @reporting_lack_of_memory
    def generate(
        self,
        prompts: Prompts,
        max_new_tokens: int,
        *,
        stop: Sequence[int | str] = (),
        ignore_eos: bool = False,
        adapter: Adapters = None,
        chat_template_kwargs: Variables = None,
        **sampling: Unpack[SamplingOptions],
    ) -> list[Any]:
        """Continue each prompt: new ids for a list of ids, new text for a string or a conversation.

        With `logprobs`, each answer is instead a list of `Token`. An encoder-decoder model reads each prompt
        with its encoder, and answers it.

        Args:
            max_new_tokens: The most that any prompt gets.
            stop: Ids or strings that end a row. New ids include them, and new text does not.
            ignore_eos: Go on past the model's own stop tokens.
            adapter: A switchable LoRA adapter's name, or one or None for each prompt.
            chat_template_kwargs: Variables for the chat template, such as `enable_thinking`.
            sampling: `temperature`, `top_k`, `top_p`, `min_p`, `seed`, `repetition_penalty`,
                `presence_penalty`, `frequency_penalty`, `logit_bias`, `response_format` and `logprobs`.

        Raises:
            InputError: A prompt is empty, holds an unknown id, or would overfill the cache; or an answer
                under `response_format` is not complete after `max_new_tokens`.
        """
        options = Sampling(**sampling)
        generation = self._generation(
            prompts, max_new_tokens, options, stop, ignore_eos, adapter, chat_template_kwargs
        )
        return generation.answers(self.decoder)

    def stream(
        self,
        prompts: Prompts,
        max_new_tokens: int,
        *,
        stop: Sequence[int | str] = (),
        ignore_eos: bool = False,
        adapter: Adapters = None,
        chat_template_kwargs: Variables = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Iterator[Token]:
        """Like `generate`, but yields each token as it is chosen. Work stops when iteration does."""
        options = Sampling(**sampling)
        generation = self._generation(
            prompts, max_new_tokens, options, stop, ignore_eos, adapter, chat_template_kwargs
        )
        return generation.tokens(self.decoder)

    def prompt_length(
        self, prompt: str | Sequence[Mapping[str, Any]], *, chat_template_kwargs: Variables = None
    ) -> int:
        """The tokens that a string or a conversation takes as a prompt."""
        tokenizer = require_tokenizer(self.tokenizer)
        if isinstance(prompt, str):
            return len(tokenizer.ids("prompt", prompt))
        messages = each("prompt", prompt, '[{"role": "user", "content": "Hi"}]')
        return len(tokenizer.chat_ids("prompt", messages, chat_template_kwargs))

    @reporting_lack_of_memory
    def new_cache(
        self,
        rows: int = 1,
        capacity: int | None = None,
        *,
        sources: Sequence[ArrayLike] | None = None,
        adapter: Adapters = None,
    ) -> Cache:
        """An empty cache, for a decoding loop of your own.

        Args:
            capacity: The most tokens in a row. Default: `limits.sequence`.
            sources: For an encoder-decoder model, the ids that the encoder reads for each row.
        """
        decoder = self.decoder
        limit = self.signature.max_sequence
        capacity = limit if capacity is None else whole_number("capacity", capacity)
        if capacity > limit:
            cause = f"`capacity` is {capacity}, and this model holds {limit} tokens"
            raise InputError(cause, "lower it, or compile with a higher `limits.sequence`")
        signature = self.signature
        adapters = adapter_ids(signature.adapters, adapter, whole_number("rows", rows))
        given = [] if sources is None else each("sources", sources, "[[1, 5], [7]]")
        if len(given) != (wanted := rows if signature.decoder_start else 0):
            remedy = "give a list of ids for each row" if wanted else "this model has no encoder to read them"
            raise InputError(f"there are {len(given)} `sources` for {rows} rows", remedy)
        ids = [source_ids(f"sources[{row}]", source, signature) for row, source in enumerate(given)]
        return decoder.new_cache(capacity, adapters, ids)

    def run_on_device(self, **inputs: Any) -> dict[str, DeviceArray]:
        """Like `run`, but the outputs stay on the GPU, to be read through DLPack. TensorRT only."""
        model = self.model
        if isinstance(model, Decoder) or not (gpu := model.runner.gpu):
            kind = "decoder" if self.bundle.manifest.decoding else f"`{self.bundle.manifest.target}` engine"
            raise InputError(f"a {kind} returns host arrays only", "call `run`")
        tensors = self._prepare(model, inputs)
        calls = self._calls(tensors)
        if not calls:
            return {
                name: gpu.empty(x.shape) for name, x in self._empty(tensors, self.signature.outputs).items()
            }
        return model.run(tensors, (), calls, on_device=True)

    def output_names(self, outputs: Sequence[str] | None) -> list[str]:
        """What `run` would return, given these `outputs`."""
        if outputs is None:
            return list(self.signature.outputs)
        names = each("outputs", outputs, '["logits"]')
        if not names:
            raise InputError("`outputs` is empty", "name some, or leave it out")
        for name in names:
            if not (isinstance(name, str) and name in self.signature.outputs):
                raise InputError(
                    f"this model has no output `{name}`", suggest(str(name), self.signature.outputs)
                )
        return names

    def _generation(
        self,
        prompts: Prompts,
        max_new_tokens: int,
        sampling: Sampling,
        stop: Sequence[int | str],
        ignore_eos: bool,
        adapter: Adapters,
        variables: Variables,
    ) -> Generation:
        manifest = self.decoder.manifest
        count = whole_number("max_new_tokens", max_new_tokens, least=0)
        return Generation(
            manifest, self.tokenizer, prompts, count, sampling, stop, ignore_eos, adapter, variables
        )

    def _per_text(
        self, output: str, texts: Texts, prompt: str | None, truncate: bool, adapter: Adapters
    ) -> np.ndarray:
        encodings = require_tokenizer(self.tokenizer).encode(texts, prompt, truncate)
        results = np.empty(self.signature.outputs[output].sized(len(encodings), 0), np.float32)
        for rows, batch in self._in_batches(output, encodings, adapter):
            results[rows] = batch
        return results

    def _in_batches(
        self, output: str, encodings: Sequence[Encoded], adapter: Adapters
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Some rows and their results at a time, so that memory does not grow with the number of texts."""
        batch = self.signature.max_batch
        adapters = adapter_ids(self.signature.adapters, adapter, len(encodings))
        order = sorted(range(len(encodings)), key=lambda row: -len(encodings[row]))
        for start in range(0, len(order), batch):
            rows = order[start : start + batch]
            chosen = {ADAPTER_IDS: adapters[rows]} if self.signature.adapters else {}
            inputs = padded(self.signature, [encodings[row] for row in rows])
            yield rows, self.run(**inputs, **chosen, outputs=[output])[output]

    def _require_head(self, kind: str, task: str) -> None:
        if self.bundle.manifest.head.get("kind") != kind:
            raise InputError(f"this model does not {task}", f"that takes `head.kind: {kind}`")

    def _prepare(self, model: Packer | Decoder, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if isinstance(model, Packer) and (gpu := model.runner.gpu):
            inputs = {name: gpu.borrow(name, x) if is_on_gpu(x) else x for name, x in inputs.items()}
        return prepare_inputs(self.signature, inputs)

    def _calls(self, tensors: Mapping[str, Any]) -> Sequence[Rows]:
        """The rows of each call. Only on a CPU are rows of like length worth a call of their own."""
        manifest = self.bundle.manifest
        mask = self.signature.mask(tensors)
        limit = self.signature.max_batch
        if len(mask) > 1 and self._groups_rows:
            return plan_calls(mask.sum(axis=1), limit, manifest.spec["width"])
        return in_order(len(mask), limit)

    def _empty(self, tensors: Mapping[str, Any], names: Iterable[str]) -> dict[str, np.ndarray]:
        """The outputs for a batch of no rows."""
        shape = self.signature.mask(tensors).shape
        return {name: np.empty(self.signature.outputs[name].sized(*shape), np.float32) for name in names}
