# yaml-language-server: $schema=schema.json
# torch.nn.TransformerDecoder: self-attention, attention over `encoder_hidden_states`, feed-forward.
width: 256
layers: 2
block:
  norm: {placement: post}
  attention: {heads: 4, causal: true}
  cross_attention: true  # or the keys that differ, such as {heads: 2}
  ffn: {activation: relu}
limits: {sequence: 128, memory: 512}
