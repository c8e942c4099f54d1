# yaml-language-server: $schema=schema.json
# Longformer (arXiv 2004.05150): a window, and the tokens that a call marks in `global_attention_mask`.
width: 128
layers: 2
positions: {kind: rotary}
block:
  attention:
    heads: 4
    window: 128
    global_tokens: {separate: true, default: first}
limits:
  sequence: 32768
  global_tokens: 16  # in a row
