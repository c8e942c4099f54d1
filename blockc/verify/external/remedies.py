"""How to remove each finding. The remedies for a target's operators stand beside that target's lists."""

_ORT_OPTIMISER = (
    "for ONNX Runtime, run `python -m onnxruntime.transformers.optimizer --input IN.onnx --output OUT.onnx "
    "--model_type bert --num_heads HEADS --hidden_size WIDTH` (other types: gpt2, vit, t5, ...) on an export "
    "with eager attention, or add --optimize O2 in Optimum"
)
_OPSET_23 = (
    'export scaled_dot_product_attention (in transformers, attn_implementation="sdpa") with '
    "torch.onnx.export(dynamo=True, opset_version=23), which writes ONNX's Attention"
)

FIXED_INPUTS = (
    "name the batch and sequence axes of every input in torch.onnx.export: in dynamic_shapes, or with "
    "dynamo=False in dynamic_axes; in Optimum, leave out --no-dynamic-axes"
)
CONSTANT_RESHAPE = (
    "in the model's code, pass x.shape[i] or -1 to view() and reshape(), and not len(x), int(...) or a "
    "number, which tracing records as constants; then export again"
)
FP16_REDUCTIONS = (
    "compute in fp32 there, as in x.float().pow(2).mean(-1), and cast back afterwards; or convert an fp32 "
    "export with ONNX Runtime's convert_float_to_float16, naming these operators in op_block_list"
)
FP16_STASH = "set the attribute stash_type of these nodes to 1, its default, which accumulates in fp32"
EQUAL_WEIGHTS = (
    "merge equal copies: m = onnx_ir.load(IN); "
    "onnx_ir.passes.common.DeduplicateHashedInitializersPass()(m); onnx_ir.save(m, OUT)"
)
TRANSPOSED_WEIGHTS = (
    "constant folding stores a tied weight again, transposed: pass optimize=False to torch.onnx.export, "
    "or with dynamo=False do_constant_folding=False; in Optimum, add --no-constant-folding"
)
UNUSED_INPUTS = (
    "if the model should read them, pass them on in the exported forward(); if not, leave them out of "
    "torch.onnx.export's arguments, or call prune_graph() on ONNX Runtime's OnnxModel"
)
NO_MASK = (
    "give torch.onnx.export an example mask, name it attention_mask in input_names, and pass it on to the "
    "model in forward(); until then, batch only rows of equal length"
)

# A graph that blockc wrote is changed through its spec and `compile`, not through an exporter.
OWN_UNFUSED = (
    "compile without --no-fuse; if it stays unfused, `blockc inspect SPEC --target T` names the feature "
    "that each kernel declines, so change that in the spec or choose another --target"
)
OWN_FP16_REDUCTIONS = "compile with --dtype fp32, or with bf16, which has the range of fp32"
OWN_DUPLICATES = (
    "if the copies are the token table and the head, set `head.tied: true` in the spec; "
    "otherwise the checkpoint itself repeats them"
)


def for_unfused(takes_ort_operators: bool) -> str:
    """ONNX Runtime's optimiser is offered only where its operators would not be the next finding."""
    return f"{_OPSET_23}; or, {_ORT_OPTIMISER}" if takes_ort_operators else _OPSET_23


def for_own_gap(target: str) -> str:
    return f"compile the spec with --target {target}: each target gets a graph in its own operators"
