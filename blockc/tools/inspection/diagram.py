"""Draws a layer's data flow as an SVG with its own colours and background, to look the same anywhere."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from blockc.errors import one_line
from blockc.tools.inspection.flow import Arrow, Box, Flow, Region

_LEFT, _TOP = 64, 62
_WIDTH, _HEIGHT = 184, 34  # of a box
_COLUMN_PITCH, _ROW_PITCH = 212, 76
_PADDING = 6
_LETTER_WIDTH = 7.8
_INK, _FAINT, _RESIDUAL, _FUSED = "#1f2430", "#5b6472", "#c2410c", "#15803d"
_FILLS = {
    "product": "#dbeafe",
    "mixer": "#ede9fe",
    "norm": "#fef3c7",
    "sum": "#ffedd5",
    "pointwise": "#f1f5f9",
    "end": "#ffffff",
}
_FONT = {"font-family": "system-ui, Helvetica, Arial, sans-serif", "font-size": "12", "fill": _INK}


def draw(flow: Flow, title: str, subtitle: str) -> str:
    label_ends = [_bounds(each)[2] + 16 + _LETTER_WIDTH * len(each.label) for each in flow.regions]
    width = int(max(*label_ends, *(_x(box) + _WIDTH + 24 for box in flow.boxes), 560))
    height = max(map(_y, flow.boxes)) + _HEIGHT + 52
    size = {"viewBox": f"0 0 {width} {height}", "width": str(width), "height": str(height)}
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", **size, "role": "img", **_FONT})
    _add(svg, "title", f"{title}: {subtitle}")
    _add(svg, "rect", width="100%", height="100%", rx=8, fill="#ffffff")
    heading = title if len(title) <= 60 else f"{title[:59]}…"
    _add(svg, "text", heading, x=20, y=26, font_size=15, font_weight=600)
    _add(svg, "text", subtitle, x=20, y=44, fill=_FAINT)
    for region in flow.regions:
        _region(svg, region, flow)
    for arrow in flow.arrows:
        _arrow(svg, arrow)
    for box in flow.boxes:
        _box(svg, box)
    _legend(svg, height - 20)
    indent(svg)
    return tostring(svg, encoding="unicode") + "\n"


def _add(parent: Element, tag: str, text: str = "", /, **attributes: object) -> Element:
    named = {name.rstrip("_").replace("_", "-"): str(value) for name, value in attributes.items()}
    element = SubElement(parent, tag, named)
    element.text = one_line(text) or None
    return element


def _x(box: Box) -> int:
    return _LEFT + box.column * _COLUMN_PITCH


def _y(box: Box) -> int:
    return _TOP + box.row * _ROW_PITCH


def _bounds(region: Region) -> tuple[int, int, int, int]:
    xs, ys = list(map(_x, region.boxes)), list(map(_y, region.boxes))
    return min(xs) - _PADDING, min(ys) - _PADDING, max(xs) + _WIDTH + _PADDING, max(ys) + _HEIGHT + _PADDING


def _frame(parent: Element, is_fused: bool, **place: object) -> None:
    if is_fused:
        _add(parent, "rect", rx=8, **place, fill="#dcfce7", stroke=_FUSED)
    else:
        _add(parent, "rect", rx=8, **place, fill="none", stroke=_FAINT, stroke_dasharray="4 3")


def _region(svg: Element, region: Region, flow: Flow) -> None:
    left, top, right, bottom = _bounds(region)
    group = _add(svg, "g", class_="fused" if region.is_fused else "unfused")
    _add(group, "title", region.reasons or region.label)
    _frame(group, region.is_fused, x=left, y=top, width=right - left, height=bottom - top)
    # The label goes beside the last row that has no neighbour, or else above the frame.
    crowded = {box.row for box in flow.boxes if _x(box) > right}
    free = [box for box in region.boxes if box.row not in crowded]
    above = {"x": left + 2, "y": top - 3, "font_size": 10}
    place = {"x": right + 8, "y": _y(free[-1]) + 21} if free else above
    _add(group, "text", region.label, fill=_FUSED if region.is_fused else _FAINT, font_weight=600, **place)


def _arrow(svg: Element, arrow: Arrow) -> None:
    start, end = arrow.start, arrow.end
    if arrow.is_residual:
        x0, y0 = _x(start), _y(start) + _HEIGHT // 2 + 6
        x1, y1 = _x(end), _y(end) + _HEIGHT // 2 - 6
        lane = _LEFT - 36
        path = f"M{x0} {y0}H{lane + 8}q-8 0-8 8V{y1 - 8}q0 8 8 8H{x1 - 6}"
        _add(svg, "path", d=path, fill="none", stroke=_RESIDUAL, stroke_width=2, class_="residual")
        _add(svg, "path", d=f"M{x1} {y1}l-8-4v8z", fill=_RESIDUAL)
        return
    x0, y0 = _x(start) + _WIDTH // 2, _y(start) + _HEIGHT
    x1, y1 = _x(end) + _WIDTH // 2, _y(end)
    turn = y1 - (13 if x0 < x1 and start.column else 17)  # two branches that fan out must not share a line
    path = f"M{x0} {y0}V{turn}H{x1}V{y1 - 5}"
    _add(svg, "path", d=path, fill="none", stroke=_FAINT, stroke_linejoin="round")
    _add(svg, "path", d=f"M{x1} {y1}l-3.5-7h7z", fill=_FAINT)


def _box(svg: Element, box: Box) -> None:
    group = _add(svg, "g", class_="box")
    x, y = _x(box), _y(box)
    radius = _HEIGHT // 2 if box.kind == "end" else 5
    colours = {"fill": _FILLS[box.kind], "stroke": "#94a3b8"}
    _add(group, "rect", x=x, y=y, width=_WIDTH, height=_HEIGHT, rx=radius, **colours)
    middle = x + _WIDTH // 2
    baseline = y + (15 if box.detail else 21)
    _add(group, "text", box.title, x=middle, y=baseline, text_anchor="middle", font_weight=600)
    if box.detail:
        size = min(10, round(1.75 * _WIDTH / len(box.detail), 1))
        _add(group, "text", box.detail, x=middle, y=y + 28, text_anchor="middle", font_size=size, fill=_FAINT)
    if box.kind != "end" or box.title != "output":
        shape = f"[tokens, {box.width}]"
        _add(svg, "text", shape, x=middle + 6, y=y + _HEIGHT + 18, font_size=9, fill=_FAINT)


def _legend(svg: Element, y: int) -> None:
    _add(svg, "path", d=f"M20 {y - 4}h24", stroke=_RESIDUAL, stroke_width=2)
    for x, is_fused in ((160, True), (330, False)):
        _frame(svg, is_fused, x=x, y=y - 12, width=24, height=16)
    for x, text in ((50, "residual path"), (190, "one fused operator"), (360, "left as separate operators")):
        _add(svg, "text", text, x=x, y=y, font_size=11, fill=_FAINT)
