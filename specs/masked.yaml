# yaml-language-server: $schema=schema.json
# The classic encoder block, with PyTorch's mask for each call: engine.run(hidden_states=x, attn_mask=hidden).
width: 512
layers: 1
block:
  norm: {kind: layer, placement: pre}
  attention: {heads: 8, mask: true}
  ffn: {activation: relu, hidden: 2048}
limits: {sequence: 512}
