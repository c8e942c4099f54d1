"""Builds a plan: a graph's pieces go through the interpreter, `torch.export` and AOTInductor."""
