"""The format of a bundle's sampler: GPU kernels that run in order, each on the same arguments."""

from pydantic import BaseModel


class StoredKernel(BaseModel):
    name: str
    ptx: str
    """The driver compiles this for whichever GPU it has."""
    threads: int
    shared_bytes: int
    parameters: int
    """Triton adds pointers of its own after the kernel's arguments. These kernels use none of them."""
    tokens_per_block: int | None
    """None if one block takes a whole row."""


class StoredSampler(BaseModel):
    kernels: tuple[StoredKernel, ...]
