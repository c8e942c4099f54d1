"""The rules that span several sections of a spec."""

from blockc.errors import suggest
from blockc.spec import model, schema
from blockc.spec.document import Key
from blockc.spec.refusals import Refuse


def check_combinations(written: schema.SpecSection, spec: model.Spec, refuse: Refuse) -> None:
    for check in (_check_name, _check_weights, _check_lora, _check_text, _check_template):
        check(written, refuse)
    _check_inputs(written, spec, refuse)
    for prefix, stack in spec.stacks.items():
        _check_shared_tables(stack, bool(spec.adapters), refuse.within((*prefix.split(".")[:-1], "block")))
    if spec.encoder:
        _check_encoder(spec, spec.encoder, refuse)
    if spec.generates:
        _check_decoder(written, spec, refuse)


def _check_name(written: schema.SpecSection, refuse: Refuse) -> None:
    name = written.name
    if name and (set(name) & set("/\\:") or not name.isprintable() or not name.strip(". ")):
        refuse(("name",), "it must be usable as a folder name", "use letters, digits, `-` and `_`")


def _check_weights(written: schema.SpecSection, refuse: Refuse) -> None:
    weights = written.weights
    if weights.source is None:
        for name in ("revision", "key", "layout", "modules"):
            if getattr(weights, name) not in (None, []):
                remedy = "give `weights.source` or `--weights`; for random weights, remove this key"
                refuse(("weights", name), "there is no checkpoint for it to apply to", remedy)
    elif weights.seed is not None:
        refuse(("weights", "seed"), "only random weights have a seed", "remove it or the source")


def _check_text(written: schema.SpecSection, refuse: Refuse) -> None:
    if not (text := written.text):
        return
    if not (written.encoder or written).embeddings:
        refuse(("text",), "this model takes no tokens", "add `embeddings.vocab`, or remove it")
    if text.source is None and written.weights.source is None:
        remedy = "give `text.source` or `weights.source`, or remove `text`"
        refuse(("text",), "there is no checkpoint to take a tokenizer from", remedy)
    if text.source is None and text.revision is not None:
        refuse(("text", "revision"), "there is no `text.source` for it to apply to", "remove it")
    if text.default_prompt is not None and text.default_prompt not in text.prompts:
        remedy = suggest(text.default_prompt, text.prompts) if text.prompts else "add `text.prompts`"
        refuse(("text", "default_prompt"), "it names no prompt", remedy)
    if written.head and written.head.kind is model.HeadKind.LANGUAGE_MODEL:
        for name in ("truncate", "prompts", "template"):
            if getattr(text, name):
                refuse(("text", name), "generation takes each prompt as it is", "remove it")


def _check_template(written: schema.SpecSection, refuse: Refuse) -> None:
    if not (written.text and written.text.template and (head := written.head)):
        return
    if not head.include_prompt:
        cause = "a template gives the prompt no place of its own, so `head.include_prompt` must stay true"
        refuse(("text", "template"), cause, "remove one of the two")
    if head.kind in (model.HeadKind.TOKEN_CLASSIFICATION, model.HeadKind.QUESTION_ANSWERING):
        refuse(("text", "template"), "spans could not be traced back through it", "remove it")


def _check_lora(written: schema.SpecSection, refuse: Refuse) -> None:
    if not (lora := written.lora):
        return
    if lora.mode is model.LoraMode.MERGED and len(lora.adapters) > 1:
        remedy = "keep one, or set `mode: switchable` so that each call picks one"
        refuse(("lora", "adapters"), "only one adapter can be merged", remedy)
    for name, adapter in lora.adapters.items():
        key: Key = ("lora", "adapters", name) if refuse.root.find(("lora", "adapters")) else ("lora",)
        if adapter.source and not written.weights.source:
            refuse(key, "an adapter needs the weights that it was trained on", "give `weights.source`")
        elif written.weights.source and not adapter.source:
            refuse(key, "a random adapter would spoil real weights", "give its `source`")
        for unused in ("rank", "targets") if adapter.source else ("revision",):
            if getattr(adapter, unused) is not None:
                cause = "the adapter's own files say that" if adapter.source else "there is no `source`"
                refuse((*key, unused), cause, "remove it")


def _check_inputs(written: schema.SpecSection, spec: model.Spec, refuse: Refuse) -> None:
    attentions = [layer.attention for layer in spec.layers]
    defaults = {each.global_tokens.default for each in attentions if each.global_tokens}
    if len(defaults) > 1:
        refuse(("overrides",), "layers differ in `global_tokens.default`", "they share one input, so use one")
    if written.limits.global_tokens and not defaults:
        refuse(("limits", "global_tokens"), "no layer has `attention.global_tokens`", "remove it")
    if written.limits.memory and not spec.limits.memory:
        refuse(("limits", "memory"), "no layer has `cross_attention`", "remove it")
    if spec.embeddings and spec.embeddings.start and not (spec.encoder and spec.encoder.embeddings):
        refuse(("embeddings", "start"), "it applies only after an `encoder` that takes tokens", "remove it")
    if spec.embeddings and max(spec.embeddings.start, default=0) >= spec.embeddings.vocab:
        refuse(("embeddings", "start"), "it holds no token", f"use ids below {spec.embeddings.vocab}")
    if written.training.attention_dropout and any(each.kind == "linear" for each in attentions):
        refuse(("training", "attention_dropout"), "linear attention has no weights to drop", "remove it")
    if spec.patches and (spec.embeddings or spec.encoder):
        other = "embeddings" if spec.embeddings else "encoder"
        refuse(("patches",), f"an image is the only input, and `{other}` adds another", "keep one of the two")
    if spec.patches and (defaults or any(each.mask for each in attentions)):
        cause = "an image's tokens are made inside the graph, so a call cannot mask or mark them"
        refuse(("patches",), cause, "remove `attention.mask` and `attention.global_tokens`")


def _check_shared_tables(stack: model.Spec, has_adapters: bool, refuse: Refuse) -> None:
    attentions = [layer.attention for layer in stack.layers]
    biases = {
        (x.relative_bias.buckets, x.heads) for x in attentions if x.relative_bias and x.relative_bias.shared
    }
    if len(biases) > 1:
        cause = "the layers that share its table differ in `buckets` or `heads`"
        refuse(("attention", "relative_bias"), cause, "set `shared: false`")
    tables = [(own, layer.norm) for layer in stack.layers if (own := layer.attention.disentangled)]
    if len({(table.rows, table.norm and norm) for table, norm in tables}) > 1:
        cause = "the layers share its table, and differ in that table's size or norm"
        refuse(("attention", "disentangled"), cause, "give them the same")
    if tables and has_adapters:
        cause = "the table is projected once, when compiling, so no adapter can be switched afterwards"
        refuse(("attention", "disentangled"), cause, "use `lora.mode: merged`")


def _check_encoder(spec: model.Spec, encoder: model.Spec, refuse: Refuse) -> None:
    if not any(layer.cross_attention for layer in spec.layers):
        refuse(("encoder",), "nothing reads its result", "add `block.cross_attention: true`")
    tables = {(x.vocab, x.width) if (x := stack.embeddings) else None for stack in (spec, encoder)}
    if spec.encoder_is_tied and (len(tables) > 1 or None in tables):
        cause = "there are not two token tables of one size"
        refuse(("encoder", "tied"), cause, "give both the same `vocab` and `width`")
    for prefix, stack in spec.stacks.items():
        if stack.embeddings and stack.embeddings.token_types:
            cause = "an encoder-decoder model has no input for them"
            refuse((*prefix.split(".")[:-1], "embeddings", "token_types"), cause, "remove it")
    if encoder.embeddings and encoder.embeddings.start:
        refuse(("encoder", "embeddings", "start"), "only the decoder has start tokens", "remove it")
    no_input = "that input belongs to the decoder's tokens"
    no_routing = "the check can follow the routing of the decoder's tokens only"
    for layer in encoder.layers:
        for key, is_there, cause in (
            ("cross_attention", layer.cross_attention, "an encoder has no memory to attend to"),
            ("attention.mask", layer.attention.mask, no_input),
            ("attention.global_tokens", layer.attention.global_tokens, no_input),
            ("ffn.experts", layer.ffn.experts, no_routing),
        ):
            if is_there:
                refuse(("encoder", "block", *key.split(".")), cause, "remove it from every encoder layer")


def _check_decoder(written: schema.SpecSection, spec: model.Spec, refuse: Refuse) -> None:
    stop = written.head.stop if written.head else []
    if spec.embeddings and spec.embeddings.token_types:
        refuse(("embeddings", "token_types"), "a generated token has no type", "remove it")
    elif spec.embeddings and max(stop, default=0) >= spec.embeddings.vocab:
        refuse(("head", "stop"), f"{max(stop)} is no token", f"use ids below {spec.embeddings.vocab}")
    if not all(layer.attention.causal for layer in spec.layers):
        cause = "a language model must not see later tokens"
        refuse(("head", "kind"), cause, "set `attention.causal: true` in every layer")
    if any(layer.attention.mask for layer in spec.layers):
        refuse(("head", "kind"), "no mask can cover tokens yet to be generated", "remove `attention.mask`")
    if spec.limits.memory and not (spec.encoder and spec.encoder.embeddings):
        remedy = "add an `encoder` with `embeddings`; for logits alone, use `token_classification`"
        refuse(("head", "kind"), "generation takes its memory from an encoder of tokens", remedy)
    elif spec.encoder and spec.embeddings and not spec.embeddings.start:
        refuse(("embeddings", "start"), "generation needs a first token", "give the decoder's start token")
