# yaml-language-server: $schema=../specs/schema.json
#
# The Encoder of own_model.py. In the map, blockc's names are on the left and the checkpoint's on the right.
width: 64
layers: 3
block:
  norm: {placement: pre}
  attention: {heads: 4}
  ffn: {activation: relu, ratio: 4}
limits: {sequence: 256}
weights:
  layout:
    map:
      layers.{i}.attention.norm: blocks.{i}.ln1
      layers.{i}.attention.query+key+value.weight: blocks.{i}.attn.in_proj_weight
      layers.{i}.attention.query+key+value.bias: blocks.{i}.attn.in_proj_bias
      layers.{i}.attention.output: blocks.{i}.attn.out_proj
      layers.{i}.ffn.norm: blocks.{i}.ln2
      layers.{i}.ffn.up: blocks.{i}.mlp.0
      layers.{i}.ffn.down: blocks.{i}.mlp.3
