# yaml-language-server: $schema=schema.json
# One engine with two LoRA adapters: engine.generate(prompts, 16, adapter="legal").
width: 128
layers: 2
embeddings: {vocab: 1000}
positions: {kind: rotary}
block:
  attention: {heads: 4, causal: true}
final_norm: true
head: {kind: language_model}
limits: {sequence: 256}
lora:
  mode: switchable  # `merged` adds a single adapter to the weights, at no run-time cost
  # These are random, like the weights. With a checkpoint, name peft's folder: `legal: ./adapters/legal`.
  adapters:
    legal: {rank: 8}
    medical: {rank: 4, targets: [query, key, value, output, ffn.up]}
