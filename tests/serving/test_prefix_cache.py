"""A conversation's next turn reuses the keys and values of the earlier ones."""

import asyncio

import numpy as np
import pytest

import blockc
from blockc import MachineError
from blockc.runtime.cache import Cache
from blockc.runtime.generation import Generation
from blockc.runtime.sampling import Sampling
from blockc.serving.metrics import Metrics
from blockc.serving.prefix_cache import Sharing
from blockc.serving.service import Service
from tests.support import DECODER, ROOT, merged
from tests.support.servers import serving
from tests.support.text_models import chat_model

IDS = np.random.default_rng(0).integers(50, size=2000).tolist()


def decoder(build, options=None, **attention):
    changes = {"limits": {"sequence": 1200}, "block": {"attention": attention}}
    return build(options or {}, **merged(DECODER, changes))


def ask(service, prompt, adapter=None, key=None):
    """The answer, which must be the engine's own, and the number of tokens that were reused."""
    engine, options = service.engine, {"temperature": 1.0, "seed": 1}
    (row,) = Generation(
        engine.bundle.manifest, None, [prompt], 9, Sampling(**options), (), True, adapter
    ).rows

    async def run():
        with service.decoder.generating([row], Sharing(key)) as tokens:
            answer = [token.id async for token in tokens]
        await service.decoder._worker
        return answer

    answer = asyncio.run(run())
    assert [answer] == engine.generate([prompt], 9, ignore_eos=True, adapter=adapter, **options)
    return answer, row.cached


@pytest.mark.parametrize(
    ("target", "attention"),
    [("native", {}), ("native", {"window": 20}), ("cpu", {}), ("onnx", {}), ("cpu", {"kind": "linear"})],
)
def test_each_turn_reads_only_what_is_new_even_when_it_moves_to_a_larger_cache(build, target, attention):
    service = Service(decoder(build, {"target": target}, **attention), "", Metrics(), prefix_bytes=2**20)
    history = []
    for new in (37, 1, 200, 450, 5, 300):
        prompt = history + IDS[len(history) :][:new]
        answer, cached = ask(service, prompt)
        assert cached == max(len(history) - 1, 0)
        history = prompt + answer
    # The state of linear attention cannot be wound back to the end of the prompt.
    assert ask(service, prompt + IDS[:3])[1] in (
        (0,) if "kind" in attention else range(len(prompt), len(prompt) + 3)
    )


def test_a_part_of_anothers_prompt_is_no_hit_unless_both_have_one_key(build):
    service = Service(decoder(build), "", Metrics(), prefix_bytes=2**20)
    guess = [*IDS[:99], (IDS[99] + 1) % 50]
    for key in (None, "team"):
        assert ask(service, IDS[:100], key=key)[1] == 0
    assert [ask(service, guess, key=key)[1] for key in (None, "other", "team")] == [0, 0, 99]
    assert ask(service, IDS[:100])[1] == 99


def test_an_edited_turn_reuses_the_prompt_before_it(build):
    service = Service(decoder(build), "", Metrics(), prefix_bytes=2**20)
    history = IDS[:100] + ask(service, IDS[:100])[0]
    assert [ask(service, [*history, *question])[1] for question in ([1, 2, 3], [1, 4])] == [108, 100]


def test_an_answer_that_its_client_stopped_is_kept(build):
    engine = decoder(build)
    service = Service(engine, "", Metrics(), prefix_bytes=2**20)
    rows = Generation(engine.bundle.manifest, None, [IDS[:100]], 1000, Sampling(), (), True, None).rows

    async def stop_early():
        with service.decoder.generating(rows, Sharing()) as tokens:
            await anext(tokens)
        await service.decoder._worker

    asyncio.run(stop_early())
    assert ask(service, IDS[:120])[1] >= 100


def test_no_adapter_reads_anothers_keys():
    engine = blockc.load(blockc.compile(ROOT / "specs/lora.yaml", set={"width": 32}))
    service, adapters = Service(engine, "", Metrics(), prefix_bytes=2**20), [None, *engine.signature.adapters]
    found = [ask(service, IDS[:40], adapter)[1] for adapter in adapters * 2]
    assert found == [0] * len(adapters) + [39] * len(adapters)


def test_the_oldest_conversation_goes_when_the_memory_is_full(build):
    engine, metrics = decoder(build, {"target": "cpu"}), Metrics()
    cache = engine.new_cache()
    cache.extend([IDS[:108]])
    bound = int(2.5 * cache.row_bytes(0))
    service, prompts = Service(engine, "", metrics, prefix_bytes=bound), [IDS[at:][:100] for at in range(3)]
    for prompt in (*prompts, IDS[9:1000]):  # the last is too large by itself, and costs the others nothing
        ask(service, prompt)
        assert 0 < metrics.registry.get_sample_value("blockc_prefix_cache_bytes") <= bound
    assert [ask(service, prompt)[1] for prompt in prompts[::-1]] == [99, 99, 0]


def test_a_lack_of_memory_for_the_copy_fails_no_request(build, monkeypatch, caplog):
    def fail(*_):
        raise MachineError("out of memory", "")

    service = Service(decoder(build), "", Metrics(), prefix_bytes=2**20)
    ask(service, IDS[:50])
    monkeypatch.setattr(Cache, "save", fail)
    assert [ask(service, prompt)[1] for prompt in (IDS[1:50], IDS[:50])] == [0, 0]
    assert "out of memory" in caplog.text


def test_a_chat_is_reused_though_the_template_rewrites_the_answers_opening():
    _, tokenizer = chat_model(max_position_embeddings=512)
    tokenizer.chat_template += "<think></think>"  # as Qwen3's does, in the last turn only
    tokenizer.save_pretrained("model")
    bundle = blockc.compile(blockc.import_model("model"))
    engine, chat = blockc.load(bundle), [{"role": "user", "content": "Tell me about the tides. " * 4}]
    with serving(bundle) as server:
        create, cached = server.openai().chat.completions.create, []
        for _ in range(2):
            reply = create(model="model", messages=chat, max_tokens=8, temperature=0)
            assert [reply.choices[0].message.content] == engine.generate([chat], 8)
            cached.append(reply.usage.prompt_tokens_details.cached_tokens)
            chat += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
        assert cached == [0, engine.prompt_length(chat[:1]) - len("<think></think>")]
        assert server.metric("blockc_cached_tokens_total") == cached[1]
