"""PyTorch's precision for fp32 products. It is one setting for the whole process, which all engines share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from blockc.devices import CPU, CUDA


class SharedPrecision:
    """Calls that need the same precision may overlap. A call that needs the other waits for them."""

    def __init__(self, products: Any) -> None:
        self._products = products
        self._changed = threading.Condition()
        self._calls = 0
        self._is_tf32 = False
        self._to_restore: str | None = None

    @contextmanager
    def using(self, tf32: bool) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._calls or self._is_tf32 == tf32)
            if not self._calls:
                self._set(tf32)
            self._calls += 1
        try:
            yield
        finally:
            with self._changed:
                self._calls -= 1
                if not self._calls:
                    if self._to_restore:
                        self._products.fp32_precision = self._to_restore
                    self._changed.notify_all()

    def _set(self, tf32: bool) -> None:
        self._is_tf32 = tf32
        self._to_restore = None
        if (theirs := self._products.fp32_precision) not in (["tf32"] if tf32 else ["ieee", "none"]):
            self._to_restore = theirs
            self._products.fp32_precision = "tf32" if tf32 else "ieee"


PRECISIONS = {
    CPU: SharedPrecision(torch.backends.mkldnn.matmul),  # type: ignore[attr-defined]
    CUDA: SharedPrecision(torch.backends.cuda.matmul),
}
