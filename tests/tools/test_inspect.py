"""Costs, the diagram and the page."""

import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import yaml
from selenium import webdriver
from torch.utils.flop_counter import FlopCounterMode

import blockc
from blockc import InputError
from tests.support import DECODER, ROOT, cli, published, saved, torch_encoder
from tests.support.random_specs import random_spec

SVG = "{http://www.w3.org/2000/svg}"


@pytest.mark.parametrize(
    ("model_type", "kind"),
    [("bert", "AutoModelForSequenceClassification"), ("bart", "AutoModelForSeq2SeqLM")],
)
def test_parameters_and_flops_are_what_pytorch_counts(model_type, kind):
    sizes = {
        "decoder_layers": 2,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 24,
        "decoder_start_token_id": 0,
        "forced_eos_token_id": None,
    }
    model = published(model_type, kind, **sizes if model_type == "bart" else {})
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(torch.full((1, 20), 5))
    total = blockc.inspect(blockc.import_model("model", "spec.yaml"), length=20).total
    # PyTorch computes the hidden half of the causal scores too, and BART's last bias is a buffer.
    hidden, buffer = (2 * 4 * 32 * 190, 50) if model_type == "bart" else (0, 0)
    assert (total.flops + hidden, total.parameters - buffer) == (
        counter.get_total_flops(),
        model.num_parameters(),
    )


def test_cache_bytes_are_what_a_cache_takes(write_spec):
    spec = write_spec(**DECODER, overrides=[{"layers": 1, "attention": {"kind": "linear"}}])
    bundle = blockc.compile(spec)
    cache = blockc.load(bundle).new_cache(capacity=30)
    held = [sum(each.buffer.nbytes for each in cache._caches), cache._by_row["past_state.1"].nbytes]
    for subject in (spec, bundle):
        assert [each.cache_bytes for each in blockc.inspect(subject, length=30).costs[1:3]] == held


def test_experts_and_windows_count_only_the_work_that_is_done(write_spec):
    def flops(**block):
        return blockc.inspect(write_spec(block=block), length=40).costs[0].flops

    ffn, router = 40 * 4 * 32 * 128, 40 * 2 * 32 * 8
    assert flops(ffn={"experts": {"count": 8, "top_k": 2}}) == flops() + ffn + router
    seen = sum(abs(i - j) < 5 for i in range(40) for j in range(40))
    assert flops() - flops(attention={"window": 5}) == 4 * 32 * (1600 - seen)


def test_the_text_says_what_each_sublayer_became_and_why(write_spec):
    spec = write_spec(layers=4, overrides=[{"layers": 2, "attention": {"softcap": 5.0}}])
    text = cli("inspect", spec, "--target", "tensorrt", "--dtype", "fp16", "--ir").stdout
    assert "layers.1,3.attention" in text
    assert "attention: not fused; heads padded from 8 to 16; Attention: has no soft cap" in text
    assert "= Attention<heads=4" in text


@pytest.mark.parametrize("seed", range(40))
def test_any_layer_is_drawn_with_no_two_boxes_in_one_place(write_spec, seed):
    spec = random_spec(seed)
    found = blockc.inspect(write_spec(yaml.safe_dump(spec)), target=["cpu", "cuda", "tensorrt"][seed % 3])
    svg = ElementTree.fromstring(found.svg(spec["layers"] - 1))
    places = [(box.get("x"), box.get("y")) for box in svg.findall(f"{SVG}g[@class='box']/{SVG}rect")]
    assert len(places) == len(set(places)) > 8
    assert len(svg.findall(f"{SVG}path[@class='residual']")) >= 2


def test_the_readmes_diagram_is_current():
    assert (
        blockc.inspect(ROOT / "specs/llama-block.yaml", target="cpu").svg()
        == (ROOT / "docs/images/block.svg").read_text()
    )


@pytest.mark.parametrize(
    ("options", "message"), [({"length": 49}, "up to 48"), ({"target": "gpu"}, "no target")]
)
def test_wrong_options_are_refused(write_spec, options, message):
    with pytest.raises(InputError, match=message):
        blockc.inspect(write_spec(), **options)


@pytest.fixture(scope="module")
def browser():
    paths = [shutil.which(name) for name in ("chromium", "chromedriver")]
    assert all(paths), "install chromium and chromedriver; .ci/run shows one way"
    options = webdriver.ChromeOptions()
    options.binary_location = paths[0]
    quiet = "headless disable-gpu disable-quic no-first-run disable-sync"
    quiet += " disable-background-networking disable-component-update"
    for flag in quiet.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(paths[1])) as driver:
        yield driver


def show(browser, page):
    Path("page.html").write_text(page, encoding="utf-8")
    browser.get(Path("page.html").resolve().as_uri())
    assert not browser.get_log("browser")
    assert not browser.execute_script(
        "return document.scripts.length + performance.getEntriesByType('resource').length"
    )


def cells(browser, table):
    rows = f"[...document.querySelectorAll('#{table} tbody tr')]"
    script = f"return {rows}.map(row => [...row.cells].map(cell => cell.innerText))"
    return {row[0]: row[1:] for row in browser.execute_script(script)}


@pytest.mark.tools
def test_the_page_in_a_browser(browser, write_spec):
    name = "<img src=x onerror=alert(1)>.pt"
    bundle = blockc.compile(write_spec(), weights=saved(torch_encoder(), name))
    show(browser, blockc.inspect(bundle).html())
    assert name in browser.find_element("tag name", "p").text
    stages = ["embeddings", *(f"layers.{n}.{part}" for n in (0, 1) for part in ("attention", "ffn"))]
    assert list(cells(browser, "errors")) == [*stages, "last_hidden_state"]
    assert cells(browser, "ranges")["embeddings"][:4] == [
        "900",
        "900",
        "the residual stream",
        "73\N{MULTIPLICATION SIGN}",
    ]
    spilling = """
        const spills = (a, b) => a.left < b.left || a.right > b.right || a.top < b.top || a.bottom > b.bottom;
        const frame = text => text.closest('.box')?.querySelector('rect') ?? text.closest('svg');
        return [...document.querySelectorAll('svg text')]
            .filter(text => spills(text.getBoundingClientRect(), frame(text).getBoundingClientRect())).length
    """
    assert browser.execute_script(spilling) == 0
    browser.set_window_size(420, 800)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.tools
def test_the_page_shows_where_fp16_overflows(browser, write_spec):
    model = torch_encoder()
    model.layers[1].linear1.weight.data *= 3e4
    found = blockc.inspect(write_spec(), weights=saved(model), target="cuda", dtype="fp16")
    show(browser, found.html())
    assert "overflows fp16" in browser.find_element("id", "failure").text
    assert browser.find_element("css selector", "#ranges .over td").text == "layers.1.ffn"
