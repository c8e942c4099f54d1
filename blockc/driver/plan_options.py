"""Reads `--arch` and `--optimize-for`, and holds them to what the target and the quantisation allow."""

import re
from collections.abc import Iterable

from blockc.backends import BACKENDS
from blockc.backends.base import Backend
from blockc.backends.plans import capability, has_fp8
from blockc.bundle.manifest import PlanOptions
from blockc.dtypes import FP8, DType
from blockc.errors import InputError, MachineError, listing

Architectures = Iterable[int | str] | int | str
Shape = str | tuple[int, int] | None


def read_plan_options(
    backend: Backend, arch: Architectures, optimize_for: Shape, limits: tuple[int, int]
) -> PlanOptions:
    """`limits` are the most rows, and the most tokens in each."""
    return PlanOptions(
        architectures=_architectures(backend, [arch] if isinstance(arch, int | str) else list(arch)),
        optimize_for=None if optimize_for is None else _shape(backend, optimize_for, limits),
    )


def require_among(options: PlanOptions, architecture: str | None) -> None:
    if options.architectures and architecture not in options.architectures:
        cause = f"--arch names {listing(options.architectures)}, and this GPU is {architecture}"
        raise MachineError(cause, "add it, or remove --arch")


def require_format(quantize: str | None, options: PlanOptions, gpu: str | None) -> None:
    """`gpu` is the architecture that a plan is built for if the options name none."""
    wanted = options.architectures or filter(None, [gpu])
    if quantize == FP8 and (lacking := [name for name in wanted if not has_fp8(name)]):
        what = f"--arch names {listing(lacking)}" if options.architectures else f"this GPU is {gpu}"
        raise InputError(
            f"FP8 products need a GPU from SM89 on, and {what}",
            "use --quantize int8, or a newer architecture",
        )


def require_dtype(dtype: DType, options: PlanOptions) -> None:
    if dtype is DType.BF16 and (lacking := [name for name in options.architectures if capability(name) < 80]):
        cause = f"bf16 needs a GPU from SM80 on, and --arch names {listing(lacking)}"
        raise InputError(cause, "compile with --dtype fp16, or leave that architecture out")


def _architectures(backend: Backend, given: list[int | str]) -> tuple[str, ...]:
    if given and not backend.architectures:
        others = listing(name for name, each in BACKENDS.items() if each.architectures)
        cause = f"--arch is only for {others}, and the target is `{backend.name}`"
        raise InputError(cause, f"remove --arch, or use --target {others}")
    names = set()
    for each in given:
        name = "SM" + re.sub(r"(?i)^sm_?|\.", "", str(each).strip())
        if name not in backend.architectures:
            known = ", ".join(str(capability(x)) for x in backend.architectures)
            cause = f"the target `{backend.name}` has no architecture `{each}`"
            raise InputError(
                cause, f"give one of {known}, and repeat --arch for each; for an H100, use --target tensorrt"
            )
        names.add(name)
    return tuple(sorted(names, key=capability))


def _shape(backend: Backend, given: str | tuple[int, int], limits: tuple[int, int]) -> tuple[int, int]:
    if not backend.builds_plans:
        others = listing(name for name, each in BACKENDS.items() if each.builds_plans)
        cause = f"the target `{backend.name}` has no plan for --optimize-for to tune"
        raise InputError(cause, f"remove it, or use one of the targets {others}")
    text = "x".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
    if not (match := re.fullmatch(r"\s*([1-9][0-9]{0,8})\s*[xX\u00d7]\s*([1-9][0-9]{0,8})\s*", text)):
        raise InputError(f"--optimize-for is `{text}`", "give the rows and the tokens in each, such as 8x128")
    shape = int(match[1]), int(match[2])
    for size, limit, what, key in zip(shape, limits, ("rows", "tokens"), ("batch", "sequence"), strict=True):
        if size > limit:
            cause = f"--optimize-for asks for {size} {what}, and the model takes {limit}"
            raise InputError(cause, f"lower it, or raise `limits.{key}`")
    return shape
