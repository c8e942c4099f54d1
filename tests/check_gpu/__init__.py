"""`make check-gpu`: the GPU tests that matter most, and then the benchmark, into one report."""
