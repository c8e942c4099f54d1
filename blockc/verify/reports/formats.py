"""A report as JSON, JUnit XML or Markdown. Names from a spec or a graph stay text in each."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from blockc.bundle.summary import quantization_lines
from blockc.errors import BlockcError, listing, one_line, printable
from blockc.verify.reports.report import Report

Result = Report | BaseException
"""An error is written too, so that no earlier run's report is mistaken for this run's."""


def as_json(result: Result) -> str:
    if isinstance(result, Report):
        return result.model_dump_json(indent=1) + "\n"
    return json.dumps({"passed": False, "error": _message(result)}, indent=1) + "\n"


def as_junit(result: Result) -> str:
    suite = Element("testsuite", name="blockc validate")

    def case(group: str, name: str, problem: str | None, text: str = "", tag: str = "failure") -> None:
        element = SubElement(suite, "testcase", classname=one_line(group), name=one_line(name))
        if problem:
            SubElement(element, tag, message=one_line(problem)).text = printable(text or problem)
        elif text:
            SubElement(element, "system-out").text = printable(text)

    if isinstance(result, BaseException):
        case("blockc", "validate", _message(result).partition("\n")[0], _message(result), "error")
    else:
        failure = result.failure
        case(result.subject, "verdict", failure.cause if failure else None, result.summary())
        for run in result.runs:
            for probe in run.probes:
                case(f"{result.subject} {run.name}", probe.name, probe.fault)
        for finding in result.findings:
            name = f"{finding.kind}: {finding.message}"
            text = "\n".join(map(one_line, finding.lines()))
            case(f"{result.subject} findings", name, str(finding) if finding.fails else None, text)
    for attribute, tag in (("tests", "testcase"), ("failures", "*/failure"), ("errors", "*/error")):
        suite.set(attribute, str(len(suite.findall(tag))))
    root = Element("testsuites", suite.attrib)
    root.append(suite)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def as_markdown(result: Result) -> str:
    if isinstance(result, Report):
        return "\n\n".join(_blocks(result)) + "\n\n"
    return f"### ❌ blockc could not validate\n\n{_fenced(_message(result))}\n\n"


FORMATS: dict[str, Callable[[Result], str]] = {"json": as_json, "junit": as_junit, "markdown": as_markdown}


def _message(error: BaseException) -> str:
    return str(error) if isinstance(error, BlockcError) else printable(repr(error))


def _blocks(report: Report) -> Iterator[str]:
    verdict = "✅ Passed" if report.passed else "❌ Failed"
    yield f"### {verdict}: {_code(report.subject)} against {_code(report.spec)}"
    if report.failure:
        yield _fenced(str(report.failure))
    rows = []
    for run in report.runs:
        for name, each in run.outputs.items():
            numbers = each.overall.error, each.overall.budget, each.worst_token.error, each.worst_token.budget
            status = "passed" if run.passed or each.passed else "**failed**"
            rows.append([run.name, _code(name), *(f"{x:.1e}" for x in numbers), status])
    yield from _table(["run", "output", "error", "budget", "worst token", "budget", ""], rows)
    lines = quantization_lines(report.kernels, report.losses)
    yield from _table(["quantisation"], ([_code(line)] for line in lines))
    yield from _table(["on your inputs"], ([_code(str(each))] for each in report.effects))
    rows = []
    for finding in report.findings:
        kind = f"**{finding.kind}: failed**" if finding.fails else finding.kind
        rows.append([kind, _code(finding.message), _code(listing(finding.sites, 3)), _code(finding.remedy)])
    yield from _table(["finding", "", "where", "to remove it"], rows)
    yield from _table(["planted fault"], ([_code(str(each))] for each in report.sensitivity))
    limits = [f"inputs of up to {report.longest:,} tokens were tried", *report.limits]
    yield "\n".join(f"- {_code(each)}" for each in limits)


def _table(heads: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    if body := [[cell.replace("|", "\\|") for cell in row] for row in rows]:
        yield "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *body])


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    """In a code span nothing is markup, a link or a mention."""
    return f"{_fence(text, 1)} {one_line(text)} {_fence(text, 1)}" if text else ""


def _fenced(text: str) -> str:
    return f"{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}"
