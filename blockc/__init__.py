"""Compile a YAML description of a Transformer into a checked inference engine.

blockc.compile("specs/minilm.yaml", output="build/minilm")
engine = blockc.load("build/minilm")
outputs = engine.run(input_ids=ids, attention_mask=mask)
"""

from importlib import import_module
from typing import TYPE_CHECKING

from blockc.errors import BlockcError, CheckError, InputError, MachineError, not_installed
from blockc.runtime import Bundle, Cache, Engine, Token, load
from blockc.version import __version__

__all__ = [
    "BlockcError",
    "Bundle",
    "Cache",
    "CheckError",
    "Engine",
    "InputError",
    "MachineError",
    "Token",
    "__version__",
    "assert_valid",
    "bench",
    "build",
    "compile",
    "export_triton",
    "import_model",
    "inspect",
    "load",
    "serve",
    "trainable",
    "validate",
]

if TYPE_CHECKING:
    from blockc.building import build
    from blockc.importer import import_model
    from blockc.inspection import inspect
    from blockc.pipeline import compile
    from blockc.serving import serve
    from blockc.timing import bench
    from blockc.training import trainable
    from blockc.triton_repository import export_triton
    from blockc.validation import assert_valid, validate
else:

    def __getattr__(name: str) -> object:
        # The compiler imports torch and onnx, which a service that only loads bundles must not pay for.
        homes = {
            "compile": "pipeline",
            "build": "building",
            "import_model": "importer",
            "trainable": "training",
            "validate": "validation",
            "assert_valid": "validation",
            "inspect": "inspection",
            "bench": "timing",
            "serve": "serving",
            "export_triton": "triton_repository",
        }
        if name in homes:
            try:
                return getattr(import_module(f"blockc.{homes[name]}"), name)
            except ModuleNotFoundError as error:
                raise not_installed(error) from None
        raise AttributeError(f"module 'blockc' has no attribute {name!r}")
