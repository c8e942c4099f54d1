# yaml-language-server: $schema=schema.json
# A sliding window. Time and memory grow linearly with the length.
width: 128
layers: 2
positions: {kind: rotary}
block:
  attention:
    heads: 4
    window: 128  # 127 tokens on each side; with `causal: true`, on the left only
limits:
  sequence: 32768
