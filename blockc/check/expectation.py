"""The probes, and what the reference makes of them."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

import numpy as np

from blockc.check.budget import errors_by_row, token_sizes
from blockc.check.probes import Probe, Row, make_probes, rows_of
from blockc.check.truth import Answers, Values, answer
from blockc.errors import CheckError
from blockc.progress import Progress
from blockc.runtime.manifest import Signature
from blockc.runtime.replay import StoredProbe
from blockc.spec import SpecFile
from blockc.weights import Parameters

CHECK_THE_SCALES = "check the weights' magnitudes, and `scale` and `eps` in the spec"
_MOST_STORED_ANSWERS = 32


@dataclass(frozen=True)
class Expectation:
    file: SpecFile
    parameters: Parameters
    probes: list[Probe]
    rows: list[Row]
    answers: Answers

    def only(self, names: Container[str]) -> "Expectation":
        """For the probes of these names."""

        def kept(values: Values) -> Values:
            return {
                name: [found for row, found in zip(self.rows, rows, strict=True) if row.probe in names]
                for name, rows in values.items()
            }

        probes = [probe for probe in self.probes if probe.name in names]
        rounded = {precision: kept(values) for precision, values in self.answers.rounded.items()}
        return replace(
            self, probes=probes, rows=rows_of(probes), answers=Answers(kept(self.answers.truth), rounded)
        )

    def stored(self, signature: Signature, precision: str) -> list[StoredProbe]:
        parts: list[dict[str, dict[str, np.ndarray]]] = [{} for _ in self.probes]
        for name, truth in self.answers.truth.items():
            tokens, sizes = np.concatenate(truth), np.concatenate(token_sizes(name, truth))
            noise, start = (
                np.concatenate(errors_by_row(name, self.answers.rounded[precision][name], self.answers)),
                0,
            )
            for probe, part in zip(self.probes, parts, strict=True):
                places = np.argwhere(probe.covered(signature.outputs[name].per_token))
                sample = np.linspace(0, len(places) - 1, min(len(places), _MOST_STORED_ANSWERS), dtype=int)
                for field, array in {
                    "index": places[sample],
                    "answer": tokens[start + sample].astype(np.float32),
                    "size": sizes[start + sample],
                    "noise": noise[start + sample],
                    "worst_noise": noise.max(),
                }.items():
                    part.setdefault(field, {})[name] = array
                start += len(places)
        return [StoredProbe(probe.inputs, **part) for probe, part in zip(self.probes, parts, strict=True)]


def expect(
    file: SpecFile, parameters: Parameters, precisions: Iterable[str], progress: Progress
) -> Expectation:
    probes = make_probes(file.spec)
    rows = rows_of(probes)
    answers = answer(file.spec, parameters, rows, {"fp32", *precisions}, progress)
    if not all(np.isfinite(row).all() for found in answers.rounded["fp32"].values() for row in found):
        raise CheckError(
            "the PyTorch reference itself overflows in fp32, so no engine can be checked", CHECK_THE_SCALES
        )
    return Expectation(file, parameters, probes, rows, answers)
