"""Writes a spec for a trained model."""

from blockc.frontend.importer.command import import_model

__all__ = ["import_model"]
