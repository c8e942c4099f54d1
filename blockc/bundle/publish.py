"""Writes a bundle atomically, and never touches a file that blockc did not write."""

import ctypes
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from blockc.bundle.folder import MANIFEST, sha256
from blockc.bundle.manifest import Ownership
from blockc.errors import InputError, MachineError, listing, real_path

_WORK_PREFIX = ".blockc-staging-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield an empty folder, which replaces the destination if the block ends without an error."""
    with writing(f"the bundle {destination}"):
        destination = real_path(destination)
        _require_replaceable(destination)
        destination.parent.mkdir(parents=True, exist_ok=True)
        _sweep(destination.parent)
        work = Path(tempfile.mkdtemp(prefix=_WORK_PREFIX, dir=destination.parent))
        try:
            with FileLock(work / "lock"):
                folder = work / "bundle"
                folder.mkdir()
                yield folder
                _flush(folder)
                _replace(folder, destination)
        finally:
            shutil.rmtree(work, ignore_errors=True)


@contextmanager
def writing(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot write {what}: {error.strerror or error}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise MachineError(cause, "free some disk space, or choose another folder with -o") from error
        raise InputError(cause, "choose another folder with -o") from error


def _require_replaceable(destination: Path) -> None:
    if not destination.exists():
        return
    if not destination.is_dir():
        raise InputError(f"{destination} is a file, and a bundle is a folder", "choose another name with -o")
    if foreign := _foreign_files(destination):
        raise InputError(
            f"{destination} holds files that blockc did not write, or that have changed: {listing(foreign)}",
            "move or delete them, or choose another folder with -o",
        )
    if destination == Path.cwd() or os.path.ismount(destination):
        cause = f"{destination} is the current folder or a mount point, so it cannot be replaced in one step"
        raise InputError(cause, "choose another folder with -o")


def _foreign_files(folder: Path) -> list[str]:
    """A file counts as blockc's only while it has the content that the manifest lists."""
    while True:
        inode = folder.stat().st_ino
        digests = None
        with suppress(FileNotFoundError, IsADirectoryError, ValidationError):
            digests = Ownership.model_validate_json((folder / MANIFEST).read_bytes()).files
        with suppress(FileNotFoundError):  # here and below: another compile has just swapped the folder
            foreign = [path.name for path in folder.iterdir() if not _is_ours(path, digests)]
            if folder.stat().st_ino == inode:
                return sorted(foreign)


def _is_ours(path: Path, digests: dict[str, str] | None) -> bool:
    if digests is None:
        return False
    name = path.name
    return name == MANIFEST or (name in digests and path.is_file() and sha256(path) == digests[name])


def _sweep(parent: Path) -> None:
    """Remove what killed compiles left. A running compile takes its lock before it makes `bundle`."""
    for folder in parent.glob(f"{_WORK_PREFIX}*/bundle"):
        with suppress(Timeout, OSError), FileLock(folder.with_name("lock"), timeout=0):
            shutil.rmtree(folder.parent, ignore_errors=True)


def _flush(folder: Path) -> None:
    """Without this, a power cut could leave the new names with no data behind them."""
    for path in folder.iterdir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _replace(new: Path, destination: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.copymode(destination, new)
    try:
        new.rename(destination)
        return
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
    _require_replaceable(destination)  # files may have arrived during the compile
    if _exchange(new, destination):
        return
    previous = destination.rename(new.with_name("previous"))
    try:
        new.rename(destination)
    finally:
        if not destination.exists():
            previous.rename(destination)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system and file system can."""
    paths = os.fsencode(first), os.fsencode(second)
    if sys.platform == "darwin":
        return bool(ctypes.CDLL(None).renamex_np(*paths, _RENAME_EXCHANGE) == 0)
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(renameat2 and renameat2(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _RENAME_EXCHANGE) == 0)
