model_type: mistral
extends: llama
config:
  num_key_value_heads: 8
  intermediate_size: 14336
  max_position_embeddings: 131072
  sliding_window: 4096
spec:
  block:
    attention: {window: = sliding_window}
examples:
  - {intermediate_size: 40, num_key_value_heads: 1, head_dim: 16, sliding_window: 5, rope_theta: 500}
