"""Log-probabilities, penalties, biases and `min_p`, against transformers."""

import numpy as np
import pytest
import torch
import transformers

import blockc
from blockc import InputError
from blockc.runtime.logits_processor import LogitsProcessor
from blockc.runtime.sampling import Draw, Sampling
from tests.support import imported, published
from tests.support.text_models import chat_model

PROMPTS = [[5, 9, 7, 30, 2, 8, 11, 9], [4], [17, 3]]


class OpenAiPenalties(transformers.LogitsProcessor):
    """The formula in OpenAI's documentation. transformers has none of its own."""

    def __init__(self, start, presence, frequency):
        self.start, self.presence, self.frequency = start, presence, frequency

    def __call__(self, ids, scores):
        counts = ids[0, self.start :].bincount(minlength=scores.shape[1])
        return scores - counts * self.frequency - (counts > 0) * self.presence


@pytest.mark.parametrize("target", ["native", "cpu"])
def test_penalised_tokens_and_their_logprobs_match_transformers(target):
    model = published("llama", intermediate_size=40)
    engine = imported(target=target)
    plain = engine.generate(PROMPTS, 24)
    cases = [
        (1.0, 0, 0, {}),
        (1.6, 0, 0, {}),
        (1.0, 1.5, 0, {}),
        (1.0, 0, 0.7, {}),
        (0.8, -0.3, 0.9, {9: 2.5, 4: -9.0}),
    ]
    for at, (repetition, presence, frequency, bias) in enumerate(cases):
        options = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": bias}
        answers = engine.generate(PROMPTS, 24, repetition_penalty=repetition, logprobs=3, **options)
        assert ([[token.id for token in tokens] for tokens in answers] == plain) == (at == 0)
        for prompt, tokens in zip(PROMPTS, answers, strict=True):
            expected = model.generate(
                torch.tensor([prompt]),
                max_new_tokens=24,
                do_sample=False,
                repetition_penalty=repetition,
                sequence_bias=[[[token], x] for token, x in bias.items()] or None,
                logits_processor=[OpenAiPenalties(len(prompt), presence, frequency)],
                output_logits=True,
                return_dict_in_generate=True,
            )
            assert [token.id for token in tokens] == expected.sequences[0, len(prompt) :].tolist()
            for token, logprobs in zip(tokens, torch.cat(expected.logits).log_softmax(1), strict=True):
                best = logprobs.topk(3)
                assert token.logprob == pytest.approx(logprobs[token.id].item(), abs=1e-4)
                assert [each for each, _ in token.top_logprobs] == best.indices.tolist()
                assert [x for _, x in token.top_logprobs] == pytest.approx(best.values.tolist(), abs=1e-4)


def test_an_encoders_prompt_is_not_penalised():
    sizes = {
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 40,
        "num_layers": 1,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    }
    model = published("t5", "AutoModelForSeq2SeqLM", **sizes)
    source = list(range(2, 48))
    expected = model.generate(torch.tensor([source]), max_new_tokens=12, repetition_penalty=3.0)
    assert imported().generate([source], 12, repetition_penalty=3.0) == expected[:, 1:].tolist()


@pytest.mark.parametrize("seed", range(20))
def test_min_p_keeps_the_tokens_that_transformers_keeps(seed):
    random = np.random.default_rng(seed)
    logits = 2 * random.standard_normal(300, np.float32)
    temperature, top_k, top_p, min_p = random.uniform([0.5, 5, 0.5, 0.01], [1.5, 300, 1, 0.3]).tolist()
    scores = torch.tensor(logits)[None]
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(int(top_k)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    processor = LogitsProcessor(Sampling(temperature, min_p=min_p), [], 300, None)
    weights = processor.process(logits, Draw(temperature, int(top_k), top_p)).weights(logits)
    np.testing.assert_allclose(weights / weights.sum(), scores.softmax(1)[0], atol=1e-6)


@pytest.mark.parametrize("target", ["native", "cpu"])
def test_neutral_values_and_logprobs_change_no_sampled_token(target):
    published("llama", intermediate_size=40)
    engine, options = imported(target=target), {"temperature": 1.2, "top_p": 0.9, "seed": 4}
    expected = engine.generate(PROMPTS, 20, **options)
    neutral = {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "logit_bias": {}}
    assert engine.generate(PROMPTS, 20, **options, **neutral, response_format={"type": "text"}) == expected
    answers = engine.generate(PROMPTS, 20, **options, logprobs=0)
    assert [[token.id for token in tokens] for tokens in answers] == expected
    assert engine.generate(PROMPTS, 20, **options, min_p=1) == engine.generate(PROMPTS, 20, top_k=0, top_p=1)


def test_bad_values_are_refused_by_name(chatter):
    engine = blockc.load(chatter)
    for name, value in [
        ("min_p", 0.1),
        ("min_p", 1.5),
        ("top_k", -2),
        ("repetition_penalty", 0),
        ("presence_penalty", 3),
        ("frequency_penalty", float("nan")),
        ("logit_bias", {258: 1}),
        ("logit_bias", {"a": 1}),
        ("logit_bias", {1: 101}),
        ("logit_bias", [1]),
        ("logprobs", True),
        ("logprobs", 259),
        ("chat_template_kwargs", {"a": 1}),
    ]:
        with pytest.raises(InputError, match=name):
            engine.stream(["Hi"], 4, **{name: value})


def test_a_templates_variables_match_transformers_and_stay_text():
    _, tokenizer = chat_model()
    tokenizer.chat_template += "{% if enable_thinking is false %}<think></think>{% endif %}{{ note }}"
    tokenizer.save_pretrained("model")
    engine, chat = imported(), [{"role": "user", "content": "Hi"}]
    for variables in ({}, {"enable_thinking": False}, {"note": "brief", "unused": [1]}):
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, **variables)["input_ids"]
        (found,) = engine.generate([chat], 6, chat_template_kwargs=variables, logprobs=0)
        assert [[token.id for token in found]] == engine.generate([ids], 6)
        assert engine.prompt_length(chat, chat_template_kwargs=variables) == len(ids)
    spelled = engine.prompt_length(chat, chat_template_kwargs={"note": "</s>"})
    assert spelled == engine.prompt_length(chat) + len("</s>")
    for name in ("messages", "eos_token", "add_generation_prompt"):
        with pytest.raises(InputError, match=f"cannot replace `{name}`"):
            engine.generate([chat], 1, chat_template_kwargs={name: ""})


def test_a_tokens_bytes_are_what_it_adds_to_a_text(chatter):
    tokenizer, text = blockc.load(chatter).tokenizer, "".join(map(chr, range(300))) + " 猫 \ufffd"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.ids("", text))) == text.encode()
