"""blockc's GPU targets beside transformers, eager and compiled. Run `make bench-gpu`."""
