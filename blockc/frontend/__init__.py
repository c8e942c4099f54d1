"""From published models and checkpoints to specs and weights."""
