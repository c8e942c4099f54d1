"""An ONNX graph from any producer: read safely, understood, and run as an engine of the spec."""
