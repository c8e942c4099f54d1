"""Names the packages that are missing, at once. It imports only the standard library."""

import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
MACHINE_LACKS_SOMETHING = 3
_EITHER = {"onnxruntime": "onnxruntime-gpu", "onnxruntime-gpu": "onnxruntime"}


def version_of(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def missing(further):
    """Of blockc's dependencies and the `further` packages."""
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = [re.match(r"[\w-]+", each)[0] for each in requirements if not each.startswith("onnxruntime>")]
    return [
        name for name in (*names, *further) if not (version_of(name) or version_of(_EITHER.get(name, name)))
    ]


def require(further):
    if names := missing(further):
        print(f"error: {sys.executable} lacks {', '.join(names)}", file=sys.stderr)
        print(f"     = help: run `{sys.executable} -m pip install {' '.join(names)}`", file=sys.stderr)
        sys.exit(MACHINE_LACKS_SOMETHING)


if __name__ == "__main__":
    require(sys.argv[1:])
