"""Every command in the docs runs as printed, and every link in them resolves.

A page's `sh` and `python` blocks run in order, in a folder that holds only specs/ and examples/.

- The `python` blocks of a page share one namespace.
- A `yaml` or `python` block that starts with a file's name, as in `# encoder.yaml`, is saved and not run.
- A `blockc serve` line runs in the background, until the next such line or the page's end.
- A block directly under `<!-- needs: a GPU -->`, or any other need, is not run.

BLOCKC_DOCS_BIN names the bin folder of another environment to test, such as one with an installed wheel.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BIN = Path(os.environ.get("BLOCKC_DOCS_BIN") or Path(sys.executable).parent).absolute()

BLOCK = re.compile(r"^( *<!-- needs: [^\n]*-->\n)? *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w./-]+\.(?:py|ya?ml))\n")
SERVE = re.compile(r"^((?:\w+=\S+ )*blockc serve .*)$", re.MULTILINE)
LINK = re.compile(r'(?:\]\(|src=")(?!\w+:)([^)"\s]+)')

# Runs each block that it is sent, and answers with a line. What the blocks print goes to standard error.
PYTHON = """
import importlib, json, os, sys
answers, namespace = os.fdopen(os.dup(1), "w"), {"__name__": "__main__"}
os.dup2(2, 1)
for line in sys.stdin:
    importlib.invalidate_caches()
    exec(json.loads(line), namespace)
    print("done", file=answers, flush=True)
"""


@contextmanager
def running(*command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.wait()


@contextmanager
def serving(line):
    # The pages print one port, so tests that run side by side take turns.
    lock = FileLock(Path(tempfile.gettempdir(), f"blockc-docs-{os.getuid()}.lock"))
    with lock, running("bash", "-c", f"exec env {line}") as server:
        ready = server.stdout.readline()
        print(ready, end="", flush=True)
        assert "http://127.0.0.1:" in ready, f"`{line}` did not start on loopback"
        yield


def run_shell(code, server):
    for part in filter(str.strip, SERVE.split(code.replace("\\\n", ""))):
        if SERVE.match(part):
            server.close()
            server.enter_context(serving(part))
        else:
            subprocess.run(["bash", "-eo", "pipefail", "-c", part], check=True, stdin=subprocess.DEVNULL)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_runs_as_printed(page, tmp_path, monkeypatch):
    for folder in ("specs", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / "work" / folder)
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("PATH", str(BIN), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    (tmp_path / ".curlrc").write_text("fail-with-body\n")  # or curl exits 0 when a request is refused
    monkeypatch.setenv("CURL_HOME", str(tmp_path))

    with running(BIN / "python", "-c", PYTHON) as python, ExitStack() as server:
        for needs, language, indented in BLOCK.findall(page.read_text()):
            if needs or language not in ("sh", "python", "yaml"):
                continue
            code = textwrap.dedent(indented)
            print(f"\n```{language}\n{code}```", flush=True)
            if language == "sh":
                run_shell(code, server)
            elif named := FILE_NAME.match(code):
                Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
                Path(named[1]).write_text(code)
            elif language == "python":
                print(json.dumps(code), file=python.stdin, flush=True)
                assert python.stdout.readline(), f"this block failed:\n{code}"


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_resolves():
    broken = []
    for page in PAGES:
        for link in LINK.findall(prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken, "\n".join(broken)
