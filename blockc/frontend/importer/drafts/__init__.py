"""Specs for bare checkpoints, which have no config.json.

inventory  sorts the checkpoint's tensors into modules, and reads any settings that were saved with them
drafter    writes what names and shapes show, with `layer` for a layer's parts; the rest are blanks
search     fills the blanks, by comparing candidates with the user's own model
"""
