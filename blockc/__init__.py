"""Compile a YAML description of a Transformer into a checked inference engine.

blockc.compile("specs/minilm.yaml", output="build/minilm")
engine = blockc.load("build/minilm")
outputs = engine.run(input_ids=ids, attention_mask=mask)
"""

from importlib import import_module
from typing import TYPE_CHECKING

from blockc.errors import BlockcError, CheckError, InputError, MachineError, not_installed
from blockc.runtime import Bundle, Cache, Engine, Span, Token, load
from blockc.version import __version__

__all__ = [
    "BlockcError",
    "Bundle",
    "Cache",
    "CheckError",
    "Engine",
    "InputError",
    "MachineError",
    "Span",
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
    from blockc.driver.build import build
    from blockc.driver.compile import compile
    from blockc.driver.validate import assert_valid, validate
    from blockc.frontend.importer import import_model
    from blockc.reference.training import trainable
    from blockc.serving import serve
    from blockc.tools.inspection import inspect
    from blockc.tools.timing import bench
    from blockc.tools.triton import export_triton
else:

    def __getattr__(name: str) -> object:
        # The compiler imports torch and onnx, which a service that only loads bundles must not pay for.
        homes = {
            "compile": "driver.compile",
            "build": "driver.build",
            "import_model": "frontend.importer",
            "trainable": "reference.training",
            "validate": "driver.validate",
            "assert_valid": "driver.validate",
            "inspect": "tools.inspection",
            "bench": "tools.timing",
            "serve": "serving",
            "export_triton": "tools.triton",
        }
        if name in homes:
            try:
                return getattr(import_module(f"blockc.{homes[name]}"), name)
            except ModuleNotFoundError as error:
                raise not_installed(error) from None
        raise AttributeError(f"module 'blockc' has no attribute {name!r}")
