"""From the IR to ONNX, by ordered rules, and an interpreter for the result."""
