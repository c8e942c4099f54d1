"""What a built engine is tied to, and where what was learnt in building it is kept."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path

from blockc.errors import listing

SYSTEM = f"{platform.system()} {platform.machine()}"


@dataclass(frozen=True)
class PlanInfo:
    library: str
    system: str
    architectures: tuple[str, ...]
    instructions: tuple[str, ...] = ()
    """Those that the CPU must have."""
    notes: tuple[str, ...] = ()

    def mismatches(
        self, library: str, system: str, architecture: str | None, instructions: tuple[str, ...] = ()
    ) -> list[str]:
        """With no architecture, no GPU is compared."""
        found = [
            f"it was built {word} {built}, and this machine has {here}"
            for word, built, here in (("with", self.library, library), ("on", self.system, system))
            if built != here
        ]
        if architecture and architecture not in self.architectures:
            found.append(f"it was built for {', '.join(self.architectures)}, and this GPU is {architecture}")
        if lacking := [name for name in self.instructions if name not in instructions]:
            found.append(f"it was built on a CPU with {listing(lacking, 4)}, which this one lacks")
        return found


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "blockc")
