"""Builds an `inductor` plan: a graph's pieces go through the executor, `torch.export` and AOTInductor."""

from blockc.backends.inductor.aot.plan import build_plans

__all__ = ["build_plans"]
