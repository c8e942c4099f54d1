"""What the CUDA backends share: the driver, device tensors, and the choice of CUDA graphs."""
