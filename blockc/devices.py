"""The kinds of device that an engine can run on."""

CPU, CUDA = "cpu", "cuda"
