"""Stand-ins for a GPU, under blockc's real GPU code. They prove the host's logic, and no GPU's numbers.

| module | stands in for | what stays real above it |
| --- | --- | --- |
| `libraries` | CUDA's shared libraries | ONNX Runtime's CUDA provider, NVIDIA's Python bindings |
| `driver` | the CUDA driver: memory, streams and graphs | `blockc.backends.cuda.driver` |
| `sampler` | the sampler's machine code | its kernels' source, in Triton's interpreter |
| `tensorrt` | a TensorRT plan | TensorRT's parser, blockc's builder and runner |
| `cuda_provider` | the results of the provider's kernels | its placement, checks and choice of kernels |
| `torch_cuda` | `torch.cuda`, and compiled packages | the `inductor` runner |
| `h100` | the device that Inductor and Triton compile for | PyTorch's CUDA build, Triton, g++ |

A library cannot be unloaded, so they get processes of their own: `pytest -p tests.stand_ins.plugin`, or
`process.py` for a test that runs elsewhere.
"""
