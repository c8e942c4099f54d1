# BERT, with embeddings that may be narrower than the layers.
model_type: electra
extends: bert
config:
  embedding_size: 128
  hidden_size: 256
  num_attention_heads: 4
  intermediate_size: 1024
harmless: [summary_*]
spec:
  embeddings: {width: = embedding_size if embedding_size != hidden_size else none}
heads:
  sequence_classification: {dense: {activation: gelu}}
  masked_language_model: {dense: {size: = embedding_size, activation: gelu}}
layout:
  prefix: electra.
  map:
    embeddings.projection: embeddings_project
    head.dense: classifier.dense
    head.output: [classifier.out_proj, classifier]
  heads:
    masked_language_model:
      head.dense: generator_predictions.dense
      head.norm: generator_predictions.LayerNorm
      head.output: generator_lm_head
  ignore: [discriminator_predictions, generator_predictions, generator_lm_head]
examples:
  - {embedding_size: 12, intermediate_size: 40, hidden_act: relu, type_vocab_size: 3, layer_norm_eps: 1e-2}
  - {embedding_size: 32, intermediate_size: 40, tie_word_embeddings: false}
