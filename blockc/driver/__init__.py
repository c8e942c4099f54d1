"""The pipelines behind `compile`, `build` and `validate`."""
