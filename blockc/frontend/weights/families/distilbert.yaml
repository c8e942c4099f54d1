model_type: distilbert
config:
  vocab_size: 30522
  dim: 768
  n_layers: 6
  n_heads: 12
  hidden_dim: 3072
  activation: gelu
  max_position_embeddings: 512
  tie_word_embeddings: true
aliases: {hidden_size: dim, num_hidden_layers: n_layers, num_attention_heads: n_heads}
# Sinusoids are stored in the checkpoint, like learned positions.
harmless: [sinusoidal_pos_embds, tie_weights_]
spec:
  width: = dim
  layers: = n_layers
  embeddings: {vocab: = vocab_size, norm: true}
  positions: {kind: learned, size: = max_position_embeddings}
  block:
    norm: {kind: layer, placement: post, eps: 1e-12}
    attention: {heads: = n_heads, causal: false}
    ffn: {activation: = plain(activation), hidden: = hidden_dim}
  limits: {sequence: = max_position_embeddings}
heads:
  sequence_classification: {pool: first, dense: {activation: relu}}
  token_classification: {}
  question_answering: {}
  masked_language_model: {dense: {activation: = plain(activation), norm: true}, tied: = tie_word_embeddings}
layout:
  prefix: distilbert.
  map:
    embeddings.token: embeddings.word_embeddings
    embeddings.position: embeddings.position_embeddings
    embeddings.norm: embeddings.LayerNorm
    layers.{i}.attention.query: transformer.layer.{i}.attention.q_lin
    layers.{i}.attention.key: transformer.layer.{i}.attention.k_lin
    layers.{i}.attention.value: transformer.layer.{i}.attention.v_lin
    layers.{i}.attention.output: transformer.layer.{i}.attention.out_lin
    layers.{i}.attention.norm: transformer.layer.{i}.sa_layer_norm
    layers.{i}.ffn.up: transformer.layer.{i}.ffn.lin1
    layers.{i}.ffn.down: transformer.layer.{i}.ffn.lin2
    layers.{i}.ffn.norm: transformer.layer.{i}.output_layer_norm
    head.dense: pre_classifier
    head.output: classifier
  heads:
    question_answering: {head.output: qa_outputs}
    masked_language_model: {head.dense: vocab_transform, head.norm: vocab_layer_norm, head.output: vocab_projector}
  ignore: [embeddings.position_ids, vocab_transform, vocab_layer_norm, vocab_projector]
examples:
  - {hidden_dim: 40, activation: relu, sinusoidal_pos_embds: true}
