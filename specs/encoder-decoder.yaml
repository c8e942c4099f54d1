# yaml-language-server: $schema=schema.json
# A model that answers its input, as BART does. The encoder runs once for each prompt.
width: 128
layers: 2
embeddings: {vocab: 1000, start: 1}  # every answer begins with the token 1
positions: {kind: sinusoidal}
block:
  attention: {heads: 4, causal: true}
  cross_attention: true
final_norm: true
encoder:
  layers: 3
  embeddings: {vocab: 1000}
  tied: true  # one token table for both
  positions: {kind: sinusoidal}
  block:
    attention: {heads: 4}
  final_norm: true
head: {kind: language_model, tied: true, stop: 2}
limits: {sequence: 128, memory: 256}
