"""Commands that work on a finished spec or bundle: `inspect`, `bench` and `triton`."""
