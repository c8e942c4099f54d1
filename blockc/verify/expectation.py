"""The probes, with the reference's answers to them."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

import numpy as np

from blockc.bundle.signature import Signature
from blockc.errors import CheckError
from blockc.progress import Progress
from blockc.runtime.replay import StoredProbe
from blockc.spec import SpecFile
from blockc.verify.reference_runner import CHOSEN, Answers, Reference, Values, answer, select_rows
from blockc.verify.routing import near_ties
from blockc.verify.rows import Probe, Row, rows_of
from blockc.verify.tolerance import errors_by_row, token_sizes

CHECK_THE_SCALES = "check the weights' magnitudes, and `scale` and `eps` in the spec"
_MAX_STORED_ANSWERS = 32


@dataclass(frozen=True)
class Expectation:
    file: SpecFile
    reference: Reference
    probes: list[Probe]
    rows: list[Row]
    answers: Answers

    def only(self, names: Container[str]) -> "Expectation":
        """The expectation for the named probes alone."""
        probes = [probe for probe in self.probes if probe.name in names]
        kept = [at for at, row in enumerate(self.rows) if row.probe in names]
        return replace(self, probes=probes, rows=rows_of(probes), answers=self.answers.of_rows(kept))

    def following(self, chosen: Values, progress: Progress) -> "Expectation":
        """The expectation if the reference picks these experts. Only rows whose choice changes run again."""
        old = self.answers
        count = len(self.rows)
        changed = [
            at
            for at in range(count)
            if any((np.sort(rows[at]) != np.sort(old.truth[name][at])).any() for name, rows in chosen.items())
        ]
        if not changed:
            return self
        rows = [self.rows[at] for at in changed]
        new = answer(self.reference, rows, old.rounded, progress, select_rows(chosen, changed))
        places = dict(zip(changed, range(count, count + len(changed)), strict=True))
        return replace(self, answers=(old + new).of_rows([places.get(at, at) for at in range(count)]))

    def stored(self, signature: Signature, precision: str) -> list[StoredProbe]:
        parts: list[dict[str, dict[str, np.ndarray]]] = [{} for _ in self.probes]
        for name in self.answers.outputs:
            truth = self.answers.truth[name]
            tokens, sizes = np.concatenate(truth), np.concatenate(token_sizes(name, truth))
            sizes = sizes * np.concatenate(self.answers.amplification[precision][name])
            noise = np.concatenate(errors_by_row(name, self.answers.rounded[precision][name], self.answers))
            start = 0
            for probe, part in zip(self.probes, parts, strict=True):
                places = np.argwhere(probe.covered(signature.outputs[name].per_token))
                sample = np.linspace(0, len(places) - 1, min(len(places), _MAX_STORED_ANSWERS), dtype=int)
                for field, array in {
                    "index": places[sample],
                    "answer": tokens[start + sample].astype(np.float32),
                    "size": sizes[start + sample],
                    "noise": noise[start + sample],
                    "worst_noise": noise.max(),
                }.items():
                    part.setdefault(field, {})[name] = array
                start += len(places)
        each = zip(self.probes, parts, self._routing(precision), strict=True)
        return [StoredProbe(probe.inputs, **part, routing=routing) for probe, part, routing in each]

    def _routing(self, precision: str) -> list[dict[str, np.ndarray]]:
        stored: list[dict[str, np.ndarray]] = [{} for _ in self.probes]
        if routers := self.answers.routers:
            ids = np.hstack([np.concatenate(self.answers.truth[CHOSEN + scope]) for scope in routers])
            ends = np.cumsum([probe.real.sum() for probe in self.probes])[:-1]
            is_close = np.concatenate(near_ties(self.answers, precision))
            for name, tokens in (("ids", ids), ("is_close", is_close)):
                for probe, part, own in zip(self.probes, stored, np.split(tokens, ends), strict=True):
                    part[name] = np.zeros((*probe.real.shape, own.shape[1]), own.dtype)
                    part[name][probe.real] = own
        return stored


def expect(
    file: SpecFile, reference: Reference, probes: list[Probe], precisions: Iterable[str], progress: Progress
) -> Expectation:
    rows = rows_of(probes)
    answers = answer(reference, rows, {"fp32", *precisions}, progress)
    if not all(np.isfinite(row).all() for found in answers.rounded["fp32"].values() for row in found):
        cause = "the PyTorch reference itself overflows in fp32, so no engine can be checked"
        raise CheckError(cause, CHECK_THE_SCALES)
    return Expectation(file, reference, probes, rows, answers)
