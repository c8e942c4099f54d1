"""The kernels. Each is a frozen record of its sizes and operands, which emits its own code."""
