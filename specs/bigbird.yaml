# yaml-language-server: $schema=schema.json
# BigBird (arXiv 2007.14062): each block of 64 tokens sees its neighbours, the first, and three at random.
width: 128
layers: 2
positions: {kind: rotary}
block:
  attention:
    heads: 4
    sparse: {size: 64, window_blocks: 1, global_blocks: 1, random_blocks: 3, seed: 0}
limits:
  sequence: 32768
