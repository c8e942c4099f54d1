"""The types that ONNX Runtime's CUDA provider has a kernel for, at opsets 17 and 24.

From docs/OperatorKernels.md in its repository, at commit f216d452, and from Flatten on at 008eeb96.
MatMulNBits is from the symbols of version 1.32's library.
The type is that of the first input, or for Where of the second.
"""

FLOATS = {"FLOAT", "FLOAT16", "BFLOAT16"}
INTEGERS = {"INT32", "INT64"}

_GROUPS = {
    "Cast Concat Expand Gather Reshape ScatterElements Shape Size Split Transpose Unsqueeze": FLOATS
    | INTEGERS
    | {"BOOL"},
    "Abs Add Div Max Min Mod Mul ReduceSum Sub Where": FLOATS | INTEGERS,
    "CumSum Equal Greater GreaterOrEqual Less LessOrEqual ReduceMax": {"FLOAT", "FLOAT16"} | INTEGERS,
    "Attention Gemm LayerNormalization MatMul RMSNormalization RotaryEmbedding Softmax TensorScatter": FLOATS,
    "Erf Gelu Relu Sigmoid Sqrt Tanh": FLOATS,
    "BiasGelu FastGelu QuickGelu SkipLayerNormalization SkipSimplifiedLayerNormalization": FLOATS,
    "And Not Or": {"BOOL"},
    "GatherND": FLOATS | {"BOOL", "INT64"},
    "NonZero": {"FLOAT", "FLOAT16", "BOOL"} | INTEGERS,
    "Pad": {"FLOAT", "FLOAT16", "BOOL"},
    "Range": {"FLOAT"} | INTEGERS,
    "ReduceL2": {"FLOAT", "FLOAT16", "INT32"},
    "ReduceMean": FLOATS | {"INT32"},
    "GroupQueryAttention": {"FLOAT16", "BFLOAT16"},
    "PackedMultiHeadAttention": {"FLOAT", "FLOAT16"},
    "Flatten GatherElements": FLOATS | INTEGERS | {"BOOL"},
    "TopK": {"FLOAT", "FLOAT16"} | INTEGERS,
    "Xor": {"BOOL"},
    "MatMulNBits": FLOATS,
    "Exp MoE": {"FLOAT", "FLOAT16"},
}
KERNELS = {name: types for names, types in _GROUPS.items() for name in names.split()}
KERNELS |= {name: KERNELS[name] | {"UINT8"} for name in ("Cast", "Gather")}
OPSETS = (17, 24)
