"""Tiny transformers models with tokenizers, saved to the folder `model`."""

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import published

WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *"abcdefghijklmnopqrstuvwxyz:",
    "the",
    "cat",
    "##s",
    "query",
]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == "tool" %}{{ raise_exception("no tools here") }}{% endif %}
{% generation %}<{{ message.role }}>{{ message.content | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""


def bert(kind="AutoModel", lower=True, **settings):
    published("bert", kind, intermediate_size=40, **settings)
    vocab = {word: index for index, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab, do_lower_case=lower, model_max_length=12).save_pretrained("model")


def chat_model(**settings):
    """Every byte is a token, so most characters that it generates span several or are invalid."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    sizes = {"vocab_size": 258, "intermediate_size": 40, "max_position_embeddings": 128}
    model = published("llama", **sizes | settings, bos_token_id=256, eos_token_id=257)
    tokenizer.save_pretrained("model")
    return model, tokenizer
