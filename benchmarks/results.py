"""The table and the chart of blockc's targets, from the last run of each benchmark."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean

FOLDER = Path("build/bench")
WORK = {
    "encoders:\na short query": "1x16$",
    "encoders:\na ragged batch": "ragged",
    "encoders:\nfull batches": "x(128|512)",
    "t5-small": "^t5",
    "SmolLM2:\nfirst token": "first token",
    "SmolLM2:\none row": "1 row$",
    "SmolLM2:\n8 or 32 rows": "rows$",
}
COLOURS = {"fp32": "#94a3b8", "bf16": "#38bdf8", "int8": "#2563eb", "int4": "#1e3a8a"}


@dataclass(frozen=True)
class Row:
    work: str
    peer: str
    speedup: float
    target: float
    timed: tuple[Path, list[int], float, bool] | None
    """The bundle, the rows' lengths, the seconds, and whether that is one step. None for mixed work."""
    accuracy: str = ""
    is_accurate: bool = True

    @property
    def verdict(self) -> str:
        missed = [
            name
            for name, holds in (
                ("speed", self.speedup >= self.target),
                ("accuracy", self.is_accurate),
            )
            if not holds
        ]
        return f"**misses {' and '.join(missed)}**" if missed else "met"


def note_limits(threads: int, seen: list[dict[str, float]]) -> None:
    """A shared machine's speed drifts, so they are measured at every restart, and the best is taken."""
    from blockc.tools.timing.limits import measure_limits

    seen.append(measure_limits(threads).model_dump())


def save(name: str, rows: list[Row], threads: int, limits: list[dict[str, float]]) -> None:
    run = {"threads": threads, "limits": limits, "rows": list(map(asdict, rows))}
    (FOLDER / f"{name}.json").write_text(json.dumps(run, default=str))


def share(row: Row, limits: dict[str, float]) -> str:
    from blockc.bundle.opening import open_bundle
    from blockc.driver.pinned import pinned_spec
    from blockc.tools.timing.limits import Limits
    from blockc.tools.timing.work import least_seconds

    if not row.timed:
        return ""
    folder, lengths, seconds, is_step = row.timed
    bundle, length = open_bundle(Path(folder)), round(sum(lengths) / len(lengths))
    kind, least = least_seconds(
        pinned_spec(bundle).spec, bundle, Limits(**limits), len(lengths), length, is_step
    )
    return f"{least / seconds:.0%} of {kind}"


def draw(rows: list[Row], path: Path) -> None:
    """A bar for each kind of work and precision: the geometric mean of its rows."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes, labelled = figure.subplots(), {}
    for at, pattern in enumerate(WORK.values()):
        found = {
            kind: [
                x.speedup for x in rows if re.search(pattern, x.work) and kind in x.work and "," not in x.peer
            ]
            for kind in COLOURS
        }
        means = {kind: geometric_mean(speedups) for kind, speedups in found.items() if speedups}
        for place, (kind, mean) in enumerate(means.items()):
            labelled[kind] = axes.bar(
                at + 0.27 * (place - (len(means) - 1) / 2), mean, 0.25, color=COLOURS[kind]
            )
            axes.bar_label(labelled[kind], fmt="%.1f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(WORK)), list(WORK), fontsize=9)
    axes.set_ylabel("times the fastest peer's speed")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(labelled.values(), labelled.keys(), loc="upper left", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    runs = [
        json.loads((FOLDER / f"{name}.json").read_text())
        for name in ("encoder", "decoder", "encoder-decoder")
    ]
    if len({run["threads"] for run in runs}) > 1:
        raise SystemExit("the last runs had different numbers of threads; run `make bench`")
    rows = [Row(**row) for run in runs for row in run["rows"]]
    seen = [each for run in runs for each in run["limits"]]
    limits = {name: max(each[name] for each in seen) for name in seen[0]}
    print(", ".join(f"{name} {value / 1e9:.0f} G" for name, value in limits.items()), end="\n\n")
    print("| work | against | speed-up | target | accuracy | share of the limit | |")
    print("| --- | --- | ---: | ---: | --- | --- | --- |")
    for row in rows:
        cells = (
            row.work,
            row.peer,
            f"{row.speedup:.2f}",
            f"{row.target:g}",
            row.accuracy,
            share(row, limits),
            row.verdict,
        )
        print(f"| {' | '.join(cells)} |")
    draw(rows, FOLDER / "speed.png")
    print(f"\nThe chart is {FOLDER / 'speed.png'}.")


if __name__ == "__main__":
    main()
