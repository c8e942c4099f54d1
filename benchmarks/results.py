"""The table and the chart of blockc's targets, from the last run of each benchmark."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

FOLDER = Path("build/bench")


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


def main() -> None:
    from matplotlib.figure import Figure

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
    figure = Figure(figsize=(8, 0.27 * len(rows) + 1), layout="constrained")
    axes, names = figure.subplots(), [f"{row.work} ({row.peer})" for row in rows]
    axes.barh(
        names,
        [row.speedup for row in rows],
        color=["#2563eb" if row.speedup >= 1 else "#f97316" for row in rows],
    )
    axes.set_yticks(
        range(len(rows)), [f"{name}: {row.speedup:.2f}" for name, row in zip(names, rows, strict=True)]
    )
    axes.scatter(
        [row.target for row in rows], names, marker="|", s=160, color="black", label="target", zorder=3
    )
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xlabel="blockc's speed, as a multiple of the peer's", ylim=(len(rows) - 0.4, -0.6))
    axes.tick_params(labelsize=8)
    axes.legend(loc="upper right")
    figure.savefig(FOLDER / "speed.png", dpi=110)
    print(f"\nThe chart is {FOLDER / 'speed.png'}.")


if __name__ == "__main__":
    main()
