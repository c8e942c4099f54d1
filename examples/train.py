"""Train one spec with three norm placements, plot what goes on in each block, and compile the best.

python examples/train.py [--steps 600] [--output build/training]
"""

import argparse
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch.nn import functional

import blockc

SPEC = Path(__file__).parents[1] / "specs/training.yaml"
PLACEMENTS = {"post": "post-norm", "pre": "pre-norm", "deepnorm": "DeepNorm"}
BATCH, LENGTH, PEAK_RATE, CLIP = 32, 8, 2e-3, 1.0
EARLY_STEPS = 10


@dataclass
class Run:
    model: torch.nn.Module
    losses: list[float] = field(default_factory=list)
    # For each step, a number for each block.
    means: list[list[float]] = field(default_factory=list)
    deviations: list[list[float]] = field(default_factory=list)
    gradients: list[list[float]] = field(default_factory=list)


def train(placement: str, steps: int) -> Run:
    torch.manual_seed(0)
    run, outputs = Run(blockc.trainable(SPEC, set={"block.norm.placement": placement})), []
    for block in run.model.layers:
        block.register_forward_hook(lambda _block, _inputs, output: outputs.append(output.detach()))
    optimizer, warm_up = torch.optim.AdamW(run.model.parameters(), PEAK_RATE, fused=True), max(1, steps // 10)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, (1 + math.cos(math.pi * step / steps)) / 2)
    )
    for _ in range(steps):
        digits = torch.randint(10, (BATCH, LENGTH))
        outputs.clear()
        loss = functional.cross_entropy(run.model(digits)["logits"].mT, digits.sort().values)
        optimizer.zero_grad()
        loss.backward()
        run.losses.append(loss.item())
        run.means.append([output.mean().item() for output in outputs])
        run.deviations.append([output.std().item() for output in outputs])
        run.gradients.append(
            [
                torch.nn.utils.get_total_norm([each.grad for each in block.parameters()]).item()
                for block in run.model.layers
            ]
        )
        torch.nn.utils.clip_grad_norm_(run.model.parameters(), CLIP)
        optimizer.step()
        schedule.step()
    return run


def plot(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    loss, *panels = figure.subplots(1, 4)
    titles = {"means": "activation mean", "deviations": "activation deviation", "gradients": "gradient norm"}
    for colour, (placement, run) in enumerate(runs.items()):
        smoothed = np.convolve(run.losses, np.full(EARLY_STEPS, 1 / EARLY_STEPS), "valid")
        loss.plot(smoothed, color=f"C{colour}", label=PLACEMENTS[placement])
        for panel, name in zip(panels, titles, strict=True):
            values = np.array(getattr(run, name))
            panel.plot(values[:EARLY_STEPS].mean(0), "--", color=f"C{colour}", label="first steps")
            panel.plot(values[-EARLY_STEPS:].mean(0), color=f"C{colour}", label="last steps")
            panel.set(title=titles[name], xlabel="block", yscale="linear" if name == "means" else "log")
    loss.set(title="loss", xlabel="step", yscale="log")
    loss.legend()
    panels[0].legend(*(part[:2] for part in panels[0].get_legend_handles_labels()))
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--output", type=Path, default=Path("build/training"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)

    runs, finals = {}, {}
    for placement, name in PLACEMENTS.items():
        runs[placement] = train(placement, options.steps)
        finals[placement] = np.mean(runs[placement].losses[-EARLY_STEPS:])
        print(f"{name:<9}  final loss {finals[placement]:.3f}")
    plot(runs, options.output / "blocks.png")

    best, checkpoint = min(finals, key=finals.get), options.output / "model.pt"
    torch.save(runs[best].model.state_dict(), checkpoint)
    bundle = blockc.compile(
        SPEC,
        options.output / "bundle",
        weights=checkpoint,
        set={"block.norm.placement": best},
        against=runs[best].model,
    )
    digits = np.random.default_rng(1).integers(10, size=(1000, LENGTH))
    answers = blockc.load(bundle).run(input_ids=digits)["logits"].argmax(axis=-1)
    print(f"The {PLACEMENTS[best]} engine turns {digits[0]} into {answers[0]}.")
    print(
        f"It sorts {(answers == np.sort(digits)).all(axis=1).mean():.1%} of 1,000 fresh rows without a fault."
    )
    print(f"The plot is {options.output / 'blocks.png'}.")


if __name__ == "__main__":
    main()
