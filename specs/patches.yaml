# yaml-language-server: $schema=schema.json
# A small Vision Transformer (arXiv 2010.11929), from `pixel_values` to ten logits.
width: 128
layers: 4
patches: {size: 4, image: 32, channels: 3}
positions: {kind: learned, size: 65}  # 8 x 8 patches, and the class token
block:
  attention: {heads: 4}
final_norm: true
head: {kind: sequence_classification, pool: first, labels: 10}
