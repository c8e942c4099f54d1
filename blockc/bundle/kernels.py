"""The format of `kernels.json`: what a plan launches, as its builder reported."""

from collections.abc import Iterator, Sequence

from pydantic import TypeAdapter

from blockc.bundle.folder import KERNELS, Bundle
from blockc.bundle.signature import Record

PREFILL, STEP = "prefill", "step"
"""The two ways in which a plan may run `decode`: on any number of tokens, and on one for each row."""


class Kernel(Record):
    name: str
    kind: str = ""
    inputs: tuple[str, ...] = ()
    """Weights included, each as the builder's own type and shape."""
    outputs: tuple[str, ...] = ()

    def __str__(self) -> str:
        name = f"{self.name} ({self.kind})" if self.kind else self.name
        return f"{name}: {' '.join(self.inputs)} -> {' '.join(self.outputs)}" if self.outputs else name


class KernelList(Record):
    entry: str
    phase: str | None = None
    kernels: tuple[Kernel, ...]
    """In the order of their launch."""
    scratch_bytes: int | None = None
    """At the largest shape. None if the builder does not say."""

    def lines(self) -> Iterator[str]:
        scratch = "not reported" if self.scratch_bytes is None else f"{self.scratch_bytes:,} bytes"
        title = f"{self.entry}, {self.phase}" if self.phase else self.entry
        yield f"{title}: {len(self.kernels)} kernels; scratch memory: {scratch}"
        yield from (f"  {kernel}" for kernel in self.kernels)


_LISTS = TypeAdapter(list[KernelList])


def write_kernels(bundle: Bundle, lists: Sequence[KernelList]) -> None:
    (bundle.path / KERNELS).write_bytes(_LISTS.dump_json(list(lists)))


def read_kernels(bundle: Bundle) -> list[KernelList]:
    return _LISTS.validate_json((bundle.path / KERNELS).read_bytes())
