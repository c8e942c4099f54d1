"""Compiles generated functions for one instruction set, and keeps their machine code for later processes."""

import hashlib
import os
import stat
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding, ir

from blockc.backends.native.codegen.language import function
from blockc.backends.native.isa import InstructionSet
from blockc.backends.plans import cache_folder
from blockc.version import __version__

_DIGEST_BYTES = 32
_linking = threading.Lock()
# A child must not inherit a linker that another thread is in the middle of using.
os.register_at_fork(
    before=_linking.acquire, after_in_parent=_linking.release, after_in_child=_linking.release
)
_addresses: dict[tuple[object, InstructionSet], int] = {}


def compiled(key: object, isa: InstructionSet, parameters: int, emit: Callable[..., None]) -> int:
    """The function's address, valid until the process ends. The `repr` of `key` must determine its code."""
    with _linking:
        if (key, isa) not in _addresses:
            name = "f" + hashlib.sha256(repr((key, isa, _generator_version())).encode()).hexdigest()[:40]
            code = _read_cached(name) or _write_cached(name, _generate(name, isa, parameters, emit))
            _addresses[key, isa] = _link(name, code)
        return _addresses[key, isa]


@cache
def _generator_version() -> tuple[str, ...]:
    sources = sorted(Path(__file__).parents[1].rglob("*.py")) or sorted(
        Path(__file__).parents[1].rglob("*.pyc")
    )
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    return llvmlite.__version__, __version__, digest


def _target_machine(features: tuple[str, ...] = ()) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    enabled = ",".join(f"+{name}" for name in features)
    return binding.Target.from_default_triple().create_target_machine("x86-64", enabled, opt=2, jit=True)


def _generate(name: str, isa: InstructionSet, parameters: int, emit: Callable[..., None]) -> bytes:
    source = ir.Module()
    with function(source, name, parameters, isa) as arguments:
        emit(*arguments)
    machine = _target_machine(isa.features)
    source.triple = machine.triple
    source.data_layout = str(machine.target_data)
    module = binding.parse_assembly(str(source), binding.create_context())
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = False  # the kernels do both themselves
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


@cache
def _linker() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())


def _link(name: str, code: bytes) -> int:
    linker = _linker()
    linker.add_object_file(binding.ObjectFileRef.from_data(code))
    linker.finalize_object()
    return int(linker.get_function_address(name))


def _private_folder() -> Path:
    """What lies there is run, so nobody else may be able to write to it."""
    folder = cache_folder() / "native"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(folder)
    return folder


def _digest(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _read_cached(name: str) -> bytes | None:
    """The cache only saves time, so one that is missing, damaged or not private is no error."""
    with suppress(OSError, RuntimeError):  # the second if the user has no home folder
        content = (_private_folder() / name).read_bytes()
        code = content[_DIGEST_BYTES:]
        return code if content[:_DIGEST_BYTES] == _digest(name, code) else None
    return None


def _write_cached(name: str, code: bytes) -> bytes:
    with suppress(OSError, RuntimeError):
        folder = _private_folder()
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(_digest(name, code) + code)
        Path(file.name).replace(folder / name)
    return code
