"""Puts the tokenizer and the chat template in the bundle."""

from dataclasses import replace
from pathlib import Path

from tokenizers import normalizers

from blockc.bundle.folder import CHAT_TEMPLATE, TOKENIZER
from blockc.bundle.manifest import Text
from blockc.errors import InputError
from blockc.frontend.hub.repository import find_repository
from blockc.frontend.hub.tokenizer import Tokenization, read_tokenization
from blockc.frontend.weights import Weights
from blockc.runtime.chat import ChatTemplate
from blockc.runtime.templated import as_messages
from blockc.spec import SpecFile


def save_text(folder: Path, file: SpecFile, weights: Weights) -> Text | None:
    try:
        return _save(folder, file, weights)
    except InputError as error:
        raise InputError([replace(problem, place=file.place("text")) for problem in error.problems]) from None


def _save(folder: Path, file: SpecFile, weights: Weights) -> Text | None:
    written = file.written.text
    embeddings = (file.spec.encoder or file.spec).embeddings
    if not (written and embeddings):
        return None
    if written.source is not None:
        repository = find_repository(written.source, written.revision, file.path.parent)
        merged = []
    else:
        assert weights.source
        repository = weights.source.repository
        merged = [] if file.spec.adapters else [each.repository for each in weights.adapters.values()]
    if not (found := read_tokenization(repository, merged)):
        remedy = "say where it is with `text.source`, or do without text: --set text=null"
        raise InputError(f"there is no tokenizer.json with {repository.name}", remedy)
    if file.spec.adapters and written.source is None:
        _require_one_tokenizer(found, weights)
    tokenizer = found.tokenizer
    if written.lowercase:
        steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
    if written.truncate:
        if written.truncate <= tokenizer.num_special_tokens_to_add(True):
            cause = f"`text.truncate` of {written.truncate} leaves room for special tokens only"
            raise InputError(cause, "raise it")
        tokenizer.enable_truncation(written.truncate, direction=found.truncation_side)
    (folder / TOKENIZER).write_text(tokenizer.to_str(), encoding="utf-8")
    source = found.chat_template if file.spec.generates else None
    if written.template:
        source = written.template.jinja or found.chat_template
        _require_texts_to_arrive(source, found, bool(file.spec.head and file.spec.head.kind.scores))
    if source:
        # Parse the template, so that a broken one fails now and not in service.
        ChatTemplate(source, found.special_tokens)
        (folder / CHAT_TEMPLATE).write_text(source, encoding="utf-8")
    return Text(
        source=found.origin.name,
        revision=found.origin.revision,
        token_types=found.gives_token_types and (embeddings.token_types or 0) > 1,
        special_tokens=found.special_tokens,
        truncation_side="left" if found.truncation_side == "left" else "right",
        prompts=written.prompts,
        default_prompt=written.default_prompt,
        templated=written.template is not None,
        generation_prompt=written.template is None or written.template.generation_prompt,
    )


def _require_texts_to_arrive(source: str | None, found: Tokenization, takes_pairs: bool) -> None:
    """A template that does not know a role usually leaves its message out, without a word."""
    remedy = "write the model's prompt in `text.template.jinja`, or remove `text.template`"
    if not source:
        raise InputError(f"{found.origin.name} has no chat template", remedy)
    messages = as_messages(("7041", "9362") if takes_pairs else "7041")
    text = ChatTemplate(source, found.special_tokens).render("a sample", messages)
    if lost := [f"`{message['role']}`" for message in messages if message["content"] not in text]:
        raise InputError(f"the chat template leaves out the role {' and '.join(lost)}", remedy)


def _require_one_tokenizer(base: Tokenization, weights: Weights) -> None:
    """Switchable adapters must share the base model's tokenizer and chat template."""

    def fingerprint(found: Tokenization) -> tuple[object, ...]:
        return found.chat_template, found.tokenizer.get_vocab(), found.tokenizer.encode("A b", "c").ids

    for name, adapter in weights.adapters.items():
        own = read_tokenization(base.origin, [adapter.repository])
        if own and fingerprint(own) != fingerprint(base):
            raise InputError(
                f"the adapter `{name}` has another tokenizer or chat template than its base model",
                "compile it with `lora.mode: merged`, or choose one for all adapters with `text.source`",
            )
