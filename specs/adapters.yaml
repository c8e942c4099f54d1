# yaml-language-server: $schema=schema.json
# Bottleneck adapters: after the feed-forward (arXiv 1902.00751), and beside it (arXiv 2110.04366).
width: 128
layers: 2
block:
  norm: {placement: post}
  attention: {heads: 4}
  ffn:
    adapter: {size: 16, placement: serial, activation: gelu}
overrides:
  - layers: -1
    ffn:
      adapter: {size: 32, placement: parallel, activation: relu, scale: 4}
limits: {sequence: 256}
