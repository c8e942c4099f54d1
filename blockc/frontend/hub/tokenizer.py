"""A model's tokenizer: set up by transformers, and then saved in a form that needs only `tokenizers`."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from blockc.errors import BlockcError, InputError
from blockc.frontend.hub.library import quiet_transformers, transformers_config
from blockc.frontend.hub.repository import Repository

_TOKENIZER = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_OLDER_VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt")
_FURTHER_FILES = (_SETTINGS, "special_tokens_map.json", "added_tokens.json", _TEMPLATE)
_AWKWARD_TEXTS = (
    "",
    " ",
    "Hello, World! It's 12:30 -- isn't it?",
    "  two  spaces,\ta tab,\r\nand a line break \n",
    "Café cafe\u0301 İstanbul STRAẞE \ufb01 \uff21\uff22 \u00a0\u200b\u00ad",
    "你好世界。Привет! مرحبا 🌍👩\u200d🔬",
    "def f(x):\n    return x**2  # 3.14159 1,000,000",
    "\x00\x7f\ufffd ▁Ġ##s",
    "a" * 150,
)
_TRUNCATED_TOKENS = 7


@dataclass(frozen=True)
class Tokenization:
    origin: Repository
    tokenizer: Tokenizer
    """With neither padding nor truncation."""
    max_length: float
    truncation_side: str
    special_tokens: dict[str, str]
    gives_token_types: bool
    chat_template: str | None


def read_tokenization(repository: Repository, adapters: Sequence[Repository] = ()) -> Tokenization | None:
    """None if the model has no tokenizer in a form that blockc reads. An adapter's own files win."""
    origin, files = repository, _read_files(repository)
    for adapter in adapters:
        if own := _read_files(adapter):
            origin, files = adapter, _overlaid(files, own)
    if not _has_vocabulary(files):
        return None
    config = repository.json("config.json") | {"_name_or_path": repository.name}
    try:
        with quiet_transformers() as transformers:
            theirs = _load(transformers, files, config)
            if _TOKENIZER not in files and not files.keys() & theirs.vocab_files_names.values():
                return None  # transformers has made up an empty vocabulary
            if _TOKENIZER in files:
                _keep_the_authors_splitting(theirs.backend_tokenizer, Tokenizer.from_str(files[_TOKENIZER]))
            _add_the_stated_tokens(theirs, json.loads(files.get(_SETTINGS, "{}")))
            ours = _exported(theirs)
    except (BlockcError, MemoryError):
        raise
    except Exception as error:  # the libraries raise nothing more specific
        cause = f"the tokenizer of {origin.name} is damaged, or needs code of its own: {error}"
        remedy = f"If {_TOKENIZER} is whole, set `tokenizer_class` to TokenizersBackend"
        raise InputError(cause, f"fetch its files again. {remedy}") from None
    template = theirs.chat_template
    return Tokenization(
        origin,
        ours,
        theirs.model_max_length,
        theirs.truncation_side,
        {role: token for role, token in theirs.special_tokens_map.items() if isinstance(token, str)},
        "token_type_ids" in theirs.model_input_names,
        template.get("default") if isinstance(template, dict) else template,
    )


def _read_files(repository: Repository) -> dict[str, str]:
    names = [_TOKENIZER] if repository.file(_TOKENIZER) else _OLDER_VOCABULARIES
    repository.json(_SETTINGS)  # raises a clear error if the file is no JSON object
    return {name: text for name in (*names, *_FURTHER_FILES) if (text := repository.text(name)) is not None}


def _has_vocabulary(files: Mapping[str, str]) -> bool:
    return not files.keys().isdisjoint([_TOKENIZER, *_OLDER_VOCABULARIES])


def _overlaid(base: dict[str, str], own: dict[str, str]) -> dict[str, str]:
    if _has_vocabulary(own):
        return own
    states_a_template = "chat_template" in json.loads(own.get(_SETTINGS, "{}"))
    return {name: text for name, text in base.items() if not (name == _TEMPLATE and states_a_template)} | own


def _load(transformers: Any, files: Mapping[str, str], config: Mapping[str, Any]) -> Any:
    """Loads from a folder of only these files, so that transformers can reach no code and no network."""
    settings = json.loads(files.get(_SETTINGS, "{}"))
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    # transformers would silently use a generic class in place of the model's own.
    if settings.get("auto_map") and not hasattr(transformers, name):
        raise InputError(
            f"`auto_map` in {_SETTINGS} says that the tokenizer needs code of its own, which is never run",
            "if that code changes no ids, remove the setting",
        )
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {**files, "config.json": json.dumps(config)}.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        theirs = transformers.AutoTokenizer.from_pretrained(
            folder,
            config=transformers_config(transformers, config),
            local_files_only=True,
            trust_remote_code=False,
        )
    if not hasattr(theirs, "backend_tokenizer"):
        raise InputError(
            f"`{type(theirs).__name__}` is written in Python, so a bundle cannot hold it",
            "do without text: --set text=null",
        )
    return theirs


def _keep_the_authors_splitting(rebuilt: Tokenizer, saved: Tokenizer) -> None:
    """transformers 5 takes the pre-tokenizer from `tokenizer_class`, where 4 took it from tokenizer.json.

    A step that the class lacks is the author's own, and was used in training, as in SmolLM2.
    """
    if _splitting_steps(saved) - _splitting_steps(rebuilt):
        rebuilt.normalizer, rebuilt.pre_tokenizer = saved.normalizer, saved.pre_tokenizer
        rebuilt.decoder = saved.decoder


def _splitting_steps(tokenizer: Tokenizer) -> set[str]:
    """The pre-tokenizer's steps without their options, which tokenizer_config.json may rightly change."""
    steps = json.loads(tokenizer.pre_tokenizer.__getstate__()) if tokenizer.pre_tokenizer is not None else {}
    return {f"{step['type']} {step.get('pattern')}" for step in steps.get("pretokenizers", [steps]) if step}


def _add_the_stated_tokens(theirs: Any, settings: Mapping[str, Any]) -> None:
    """transformers 5 lets tokenizer.json overrule `add_bos_token` and `add_eos_token`, where 4 did not.

    Whoever wrote such a setting meant it: a last-token embedder is trained on its closing token.
    """

    def added() -> dict[str, bool]:
        ids = theirs("").input_ids
        around = theirs.backend_tokenizer.encode("a")
        opens, closes = (bool(ids) and around.special_tokens_mask[at] == 1 for at in (0, -1))
        return {
            "bos": opens and ids[0] == theirs.bos_token_id,
            "eos": closes and ids[-1] == theirs.eos_token_id,
        }

    found = added()
    wanted = {role: found[role] if (x := settings.get(f"add_{role}_token")) is None else x for role in found}
    if wanted == found:
        return
    role = next(role for role in found if wanted[role] != found[role])
    # Rewriting the template would lose any other token that it adds, such as [SEP].
    adds_nothing_else = theirs.num_special_tokens_to_add() == sum(found.values())
    if adds_nothing_else and "token_type_ids" not in theirs.model_input_names:
        theirs.add_bos_token, theirs.add_eos_token = wanted["bos"], wanted["eos"]
    if added() != wanted:
        raise InputError(
            f"`add_{role}_token: {json.dumps(wanted[role])}` in {_SETTINGS} contradicts {_TOKENIZER}",
            "remove that setting, or save the tokenizer as the model was trained with it",
        )


def _exported(theirs: Any) -> Tokenizer:
    """The tokenizer for a bundle, checked to give the same ids as transformers."""
    ours = Tokenizer.from_str(theirs.backend_tokenizer.to_str())
    ours.no_padding()
    controls = [token.content for token in list(ours.get_added_tokens_decoder().values())[:16]]
    texts = [*_AWKWARD_TEXTS, *(f"{token}\nthe a{token} b {token}" for token in controls)]
    items = [*((text,) for text in texts), *pairwise(texts[1:])]
    limit = ours.num_special_tokens_to_add(True) + _TRUNCATED_TOKENS
    ours.enable_truncation(limit, direction=theirs.truncation_side)
    _require_same_ids(ours, theirs, items, truncation=True, max_length=limit)
    ours.no_truncation()
    _require_same_ids(ours, theirs, items, truncation=False)
    return ours


def _require_same_ids(ours: Tokenizer, theirs: Any, items: list[tuple[str, ...]], **options: object) -> None:
    for item in items:
        found = ours.encode(item[0], item[1] if item[1:] else None)
        expected = theirs(*item, **options)
        expected_types = expected.get("token_type_ids", found.type_ids)
        if found.ids != expected.input_ids or found.type_ids != expected_types:
            culprit = "split_special_tokens" if theirs.split_special_tokens else type(theirs).__name__
            raise InputError(
                f"`{culprit}` does something that {_TOKENIZER} cannot hold: for {item!r} transformers gives "
                f"{expected.input_ids}, and a bundle would give {found.ids}",
                "do without text, and pass token ids: --set text=null",
            )
