"""What is validated."""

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
    """Structure before rounding, and whole rows before a cache: the first that fails says most."""
    probes: list[Probe]
    findings: list[Finding]
    limits: list[str]
    score = "identity"
    takes_positions = False

    def cover_tables(self, model: onnx_ir.Model, precision: str) -> None:
        """Adds to the probes, or else to the limits, for the rows of tables that the probes do not reach."""
        contract = self.contract
        coverage = cover_tables(model, contract, self.reference.parameters, precision, self.probes)
        self.probes += contract.fitted(coverage.probes)
        self.limits += coverage.limits

    @abstractmethod
    def tokenizer(self) -> Tokenizer | None: ...

    @abstractmethod
    def accept(self, probe: Probe) -> list[Probe]:
        """A user's inputs, in batches that it takes."""

    def other_masks(self, setup: Setup) -> Iterator[tuple[str, Setup]]:
        """The same setup with a mask in another form, and what it means if that passes."""
        return iter(())

    def feed(self, setup: Setup, probe: Probe) -> Tensors | None:
        """The probe as the graph's last call is given it."""
        return None

    def overflowing(self, probe: Probe) -> str | None:
        """The first node whose result passes fp16's range."""
        return None

    def check_quantization(self, own: Sequence[Probe], progress: Progress) -> tuple[int, tuple[Loss, ...]]:
        """The kernels that match, and the losses, on the user's `own` inputs too. Raises `CheckError`."""
        return 0, ()

    def hints(self) -> list[str]:
        """What may explain any failure."""
        return []
