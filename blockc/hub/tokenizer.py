"""A checkpoint's tokenizer, as transformers would set it up, without transformers."""

from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from blockc.errors import BlockcError, InputError
from blockc.hub.repository import Repository

_BERT = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_ROBERTA = {
    "bos": "<s>",
    "eos": "</s>",
    "sep": "</s>",
    "cls": "<s>",
    "unk": "<unk>",
    "pad": "<pad>",
    "mask": "<mask>",
}
# The kinds that were often published without a tokenizer.json, and the special tokens that they imply.
_IMPLIED = {
    "bert": _BERT,
    "distilbert": _BERT,
    "electra": _BERT,
    "gpt2": dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>"),
    "roberta": _ROBERTA,
    "bart": _ROBERTA,
    "longformer": _ROBERTA,
}
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


@dataclass(frozen=True)
class Tokenization:
    tokenizer: Tokenizer
    """With neither padding nor truncation."""
    settings: dict[str, Any]
    special_tokens: dict[str, str]
    gives_token_types: bool
    chat_template: str | None


def read_tokenization(repository: Repository) -> Tokenization | None:
    """None if the model has no tokenizer in a form that blockc reads."""
    settings = repository.json("special_tokens_map.json") | repository.json("tokenizer_config.json")
    stated = settings.get("tokenizer_class")
    config = {} if stated else repository.json("config.json")
    kind = str(stated or config.get("tokenizer_class") or config.get("model_type"))
    kind = kind.removesuffix("Fast").removesuffix("Tokenizer").lower()
    try:
        special = {f"{role}_token": token for role, token in _IMPLIED.get(kind, {}).items()}
        special |= {key: _content(settings[key]) for role in _ROLES if settings.get(key := f"{role}_token")}
        whole = repository.text("tokenizer.json")
        tokenizer = Tokenizer.from_str(whole) if whole is not None else _assemble(repository, kind, special)
        if tokenizer is None:
            return None
        _apply_settings(tokenizer, kind, settings, special, repository.json("added_tokens.json"))
        template = _chat_template(repository, settings)
    except (BlockcError, MemoryError):
        raise
    except Exception as error:  # the library raises nothing more specific
        cause = f"the tokenizer of {repository.name} is damaged: {error}"
        raise InputError(cause, "fetch its files again, or save them anew with `save_pretrained`") from None
    inputs = settings.get("model_input_names") or (["token_type_ids"] if kind in ("bert", "electra") else [])
    return Tokenization(tokenizer, settings, special, "token_type_ids" in inputs, template)


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _assemble(repository: Repository, kind: str, special: dict[str, str]) -> Tokenizer | None:
    """From the vocabulary files that came before tokenizer.json."""
    if _IMPLIED.get(kind) is _BERT and (vocabulary := repository.text("vocab.txt")):
        ids = {token: index for index, token in enumerate(vocabulary.removesuffix("\n").split("\n"))}
        tokenizer = Tokenizer(models.WordPiece(ids, unk_token=special["unk_token"]))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    elif kind in _IMPLIED and (merges := repository.text("merges.txt")):
        pairs = [line.split(" ") for line in merges.split("\n") if line and not line.startswith("#version")]
        ids = repository.json("vocab.json")
        tokenizer = Tokenizer(models.BPE(ids, [(left, right) for left, right in pairs]))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        return None
    if kind != "gpt2":
        sep, cls = ((special[role], ids[special[role]]) for role in ("sep_token", "cls_token"))
        process = processors.RobertaProcessing if _IMPLIED[kind] is _ROBERTA else processors.BertProcessing
        tokenizer.post_processor = process(sep, cls)
    return tokenizer


def _apply_settings(
    tokenizer: Tokenizer, kind: str, settings: dict[str, Any], special: dict[str, str], added: dict[str, int]
) -> None:
    """Where tokenizer_config.json and tokenizer.json disagree, transformers follows the first."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if _IMPLIED.get(kind) is _BERT:
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case", True),
        )
    if kind == "llama" and getattr(tokenizer.model, "byte_fallback", False):
        _mark_spaces(tokenizer, settings)
    if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel) and "add_prefix_space" in settings:
        tokenizer.pre_tokenizer.add_prefix_space = bool(settings["add_prefix_space"])
    described = {
        int(index): AddedToken(**token) for index, token in settings.get("added_tokens_decoder", {}).items()
    }
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    plain = {index: AddedToken(token) for token, index in added.items() if token not in special.values()}
    new = [token for _, token in sorted((plain | described).items()) if token.content not in known]
    tokenizer.add_tokens(new)
    known |= {token.content for token in new}
    others = map(_content, settings.get("additional_special_tokens") or [])
    tokenizer.add_special_tokens([token for token in (*special.values(), *others) if token not in known])


def _mark_spaces(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """Older files put SentencePiece's space after every special token. Only `legacy` asks for that."""
    prefixes = settings.get("add_prefix_space") is not False
    scheme = "never" if not prefixes else "always" if settings.get("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefixes))])


def _chat_template(repository: Repository, settings: dict[str, Any]) -> str | None:
    template = repository.text("chat_template.jinja") or settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return None if template is None else str(template)
