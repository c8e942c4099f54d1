"""A small typed vector language, and its way to machine code. It knows nothing of Transformers."""
