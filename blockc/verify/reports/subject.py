"""The subject of `validate`: a bundle or an external ONNX graph."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_ir

from blockc.backends.runner import Tensors
from blockc.bundle.manifest import Loss
from blockc.frontend.weights import Weights
from blockc.progress import Progress
from blockc.runtime.text import Tokenizer
from blockc.spec import SpecFile
from blockc.verify.comparison import Setup
from blockc.verify.external.input_contract import InputContract
from blockc.verify.external.lint import Finding
from blockc.verify.external.tables import cover_tables
from blockc.verify.reference_runner import Reference
from blockc.verify.rows import Probe


class Subject(ABC):
    graph: Path
    file: SpecFile
    weights: Weights
    reference: Reference
    contract: InputContract
    precision: str
    target: str | None
    setups: list[Setup]
    """fp32 comes before half precision, and whole rows before a cache, so the first failure says most."""
    probes: list[Probe]
    findings: list[Finding]
    limits: list[str]
    score = "identity"
    takes_positions = False

    def cover_tables(self, model: onnx_ir.Model, precision: str) -> None:
        """Adds probes for the table rows that no probe reaches, or else notes the gap in `limits`."""
        coverage = cover_tables(model, self.contract, self.reference.parameters, precision, self.probes)
        self.probes += self.contract.fitted(coverage.probes)
        self.limits += coverage.limits

    @abstractmethod
    def tokenizer(self) -> Tokenizer | None: ...

    @abstractmethod
    def accept(self, probe: Probe) -> list[Probe]:
        """A user's inputs, in batches that the subject takes."""

    def other_masks(self, setup: Setup) -> Iterator[tuple[str, Setup]]:
        """The setup with each other form of mask, and the hint to give if that form passes."""
        return iter(())

    def feed(self, setup: Setup, probe: Probe) -> Tensors | None:
        """The graph's inputs in its last call for this probe."""
        return None

    def overflowing(self, probe: Probe) -> str | None:
        """The first node whose result exceeds fp16's range."""
        return None

    def check_full_length(self, longest: int, progress: Progress) -> int:
        """Tries a row beyond the `longest` probe if it can, and returns the longest. Raises `CheckError`."""
        return longest

    def check_quantization(self, own: Sequence[Probe], progress: Progress) -> tuple[int, tuple[Loss, ...]]:
        """How many kernels match, and the losses, also on the user's `own` inputs. Raises `CheckError`."""
        return 0, ()

    def hints(self) -> list[str]:
        """Facts about the subject that may explain any failure."""
        return []
