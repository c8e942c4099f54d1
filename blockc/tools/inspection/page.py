"""One HTML page that needs no other file, and has no script."""

import math
from pathlib import Path

import jinja2

from blockc.errors import listing, printable
from blockc.tools.inspection.running import FP16_LIMIT


def render(template: str, /, **facts: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count": "{:,}".format, "short": _short, "tiny": "{:.1e}".format, "along": _along}
    environment.filters["listing"] = listing
    return environment.get_template(template).render(limit=FP16_LIMIT, **facts)


def _short(number: float) -> str:
    """Three significant digits and an SI prefix, such as `1.5 G`."""
    if not math.isfinite(number):
        return str(number)
    power = min(5, int(math.log10(max(1, float(f"{number:.3g}")))) // 3)
    return f"{number / 1000**power:.3g} {' kMGTP'[power]}".rstrip()


def _along(value: float, low: float, high: float) -> str:
    """The value's position on a logarithmic axis from `low` to `high`, as a percentage."""
    return f"{100 * math.log(min(max(value, low), high) / low) / math.log(high / low):.1f}%"
