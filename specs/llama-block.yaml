# yaml-language-server: $schema=schema.json
#
# The Llama-style block: two RMSNorms in pre position, multi-head attention, SwiGLU, no biases.
# For a decoder's grouped, causal attention:
#   blockc compile specs/llama-block.yaml --set block.attention.causal=true --set block.attention.kv_heads=2
width: 512
layers: 1
block:
  norm: {kind: rms, placement: pre, eps: 1e-6}
  attention: {heads: 8, bias: false}
  ffn: {activation: swiglu, ratio: 2.75, bias: false}
