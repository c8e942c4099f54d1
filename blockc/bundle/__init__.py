"""A compiled model on disk: its manifest, its files, and how it is published."""
