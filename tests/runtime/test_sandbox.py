"""A chat template or a family file's expression is bounded in time and memory."""

import pytest

from blockc import InputError, sandbox
from blockc.runtime.chat import ChatTemplate

CHAT = [{"role": "user", "content": "Hi"}]
DOUBLING = (
    "{%% set x = namespace(it=%s) %%}{%% for _ in range(99) %%}{%% set x.it = %s %%}{%% endfor %%}{{ x.it }}"
)


@pytest.mark.parametrize(
    "source",
    [
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' * 10 ** 10 }}",
        "{{ [['a' * 10 ** 6] * 9] * 9999 }}",
        "{{ 'a'.ljust(10 ** 10) }}",
        "{{ 'a' | center(10 ** 10) }}",
        "{{ '%9999999999s' % 'a' }}",
        "{{ '{:>9999999999}'.format('a') }}",
        "{{ ('a' * 10 ** 6).replace('a', 'b' * 10 ** 6) }}",
        "{{ range(99999) | join('a' * 10 ** 6) }}",
        "{% for _ in range(99999) %}{{ 'a' * 10 ** 6 }}{% endfor %}",
        DOUBLING % ("'a'", "x.it ~ x.it"),
        DOUBLING % ("'a' * 9999", "[x.it, x.it] * 9"),
        DOUBLING % ("3", "x.it * x.it"),
    ],
)
def test_a_huge_value_is_refused(source):
    with pytest.raises(InputError, match="too large"):
        ChatTemplate(source, {}).render("chat", CHAT)


@pytest.mark.parametrize(
    "source",
    [
        "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_an_endless_template_is_stopped(source, monkeypatch):
    template = ChatTemplate(source, {})
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(InputError, match="takes over"):
        template.render("chat", CHAT)


def test_a_large_number_is_no_width():
    assert ChatTemplate("{{ 8080 | tojson }} {{ 11008 | round }}", {}).render("chat", CHAT) == "8080 11008"
