"""One folder for each runtime: how a graph is lowered for it, built and run."""
