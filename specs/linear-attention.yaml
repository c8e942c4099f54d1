# yaml-language-server: $schema=schema.json
# Linear attention (arXiv 2006.16236). In a language model it decodes from a state of a fixed size.
width: 128
layers: 2
positions: {kind: rotary}
block:
  attention:
    heads: 4
    kind: linear
    causal: true
limits:
  sequence: 32768
