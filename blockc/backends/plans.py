"""Whether a bundle's plan suits this machine, and where what was learnt in building plans is kept."""

import os
import platform
import shlex
from pathlib import Path

from blockc.bundle.folder import Bundle, is_built
from blockc.bundle.manifest import PlanInfo
from blockc.errors import MachineError, listing

SYSTEM = f"{platform.system()} {platform.machine()}"


def require_plan(bundle: Bundle) -> PlanInfo:
    manifest = bundle.manifest
    files = {*(entry.plan for entry in manifest.entries.values()), *filter(is_built, manifest.files)}
    if not (
        manifest.plan and all(name in manifest.files and (bundle.path / name).exists() for name in files)
    ):
        cause = f"{bundle.path} needs a plan for {manifest.target}, and has only its graph"
        raise MachineError(cause, rebuild(bundle))
    return manifest.plan


def require_match(bundle: Bundle, here: PlanInfo) -> None:
    if found := mismatches(require_plan(bundle), here):
        cause = f"the plan in {bundle.path} does not suit this machine: {'; '.join(found)}"
        raise MachineError(cause, rebuild(bundle))


def mismatches(plan: PlanInfo, here: PlanInfo) -> list[str]:
    found = [
        f"it was built {word} {built}, and this machine has {own}"
        for word, built, own in (("with", plan.library, here.library), ("on", plan.system, here.system))
        if built != own
    ]
    for architecture in set(here.architectures) - set(plan.architectures):
        found.append(f"it was built for {', '.join(plan.architectures)}, and this GPU is {architecture}")
    if lacking := [name for name in plan.instructions if name not in here.instructions]:
        found.append(f"it was built on a CPU with {listing(lacking, 4)}, which this one lacks")
    return found


def rebuild(bundle: Bundle) -> str:
    return f"on the serving machine, run `blockc build {shlex.quote(str(bundle.path))}`"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "blockc")


def capability(architecture: str) -> int:
    """89 for `SM89`."""
    return int(architecture.removeprefix("SM"))


def has_fp8(architecture: str) -> bool:
    return capability(architecture) >= 89
