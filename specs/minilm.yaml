# yaml-language-server: $schema=schema.json
#
# sentence-transformers/all-MiniLM-L6-v2: a small BERT that turns a sentence into 384 numbers.
width: 384
layers: 6
embeddings: {vocab: 30522, token_types: 2, norm: true}
positions: {kind: learned, size: 512}
block:
  norm: {kind: layer, placement: post, eps: 1e-12}
  attention: {heads: 12, causal: false}
  ffn: {activation: gelu, hidden: 1536}
head: {kind: pooling, pool: mean, normalize: true}
text:
  source: &model sentence-transformers/all-MiniLM-L6-v2
  revision: &commit 1110a243fdf4706b3f48f1d95db1a4f5529b4d41
  truncate: 256
limits: {batch: 64, sequence: 512}
weights: {source: *model, revision: *commit, layout: bert}
