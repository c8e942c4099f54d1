# Qwen2 and Qwen2.5.
model_type: qwen2
extends: llama
config:
  vocab_size: 151936
  num_key_value_heads: 32
  intermediate_size: 22016
  max_position_embeddings: 32768
  use_sliding_window: false
  sliding_window: 4096
  max_window_layers: 28
  layer_types: null
require:
  use_mrope: [false]
let:
  sliding: = use_sliding_window and is_sliding(layer_types, layer, layer >= max_window_layers)
spec:
  block:
    attention: {window: = sliding_window if sliding else none, bias: qkv}
examples:
  - intermediate_size: 40
    num_key_value_heads: 2
    use_sliding_window: true
    sliding_window: 5
    max_window_layers: 1
    rope_scaling: {type: yarn, factor: 4.0, original_max_position_embeddings: 16}
