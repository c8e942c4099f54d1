# BERT, and the many models with its layers: MiniLM, E5, BGE.
model_type: bert
config:
  vocab_size: 30522
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  hidden_act: gelu
  max_position_embeddings: 512
  type_vocab_size: 2
  layer_norm_eps: 1e-12
  tie_word_embeddings: true
require:
  position_embedding_type: [absolute]
  is_causal: [false]
harmless: [cell, directionality, emb_size, pooler_*, pre_trained, structure]
spec:
  width: = hidden_size
  layers: = num_hidden_layers
  embeddings: {vocab: = vocab_size, token_types: = type_vocab_size, norm: true}
  positions: {kind: learned, size: = max_position_embeddings}
  block:
    norm: {kind: layer, placement: post, eps: = layer_norm_eps}
    attention: {heads: = num_attention_heads, causal: false}
    ffn: {activation: = plain(hidden_act), hidden: = intermediate_size}
  limits: {sequence: = max_position_embeddings}
heads:
  sequence_classification: {pool: first, dense: {activation: tanh}}
  token_classification: {}
  question_answering: {}
  masked_language_model: {dense: {activation: = plain(hidden_act), norm: true}, tied: = tie_word_embeddings}
# Early checkpoints say gamma and beta.
layout:
  prefix: bert.
  map:
    embeddings.token: embeddings.word_embeddings
    embeddings.position: embeddings.position_embeddings
    embeddings.token_type: embeddings.token_type_embeddings
    embeddings.norm.weight: [embeddings.LayerNorm.weight, embeddings.LayerNorm.gamma]
    embeddings.norm.bias: [embeddings.LayerNorm.bias, embeddings.LayerNorm.beta]
    layers.{i}.attention.query: encoder.layer.{i}.attention.self.query
    layers.{i}.attention.key: encoder.layer.{i}.attention.self.key
    layers.{i}.attention.value: encoder.layer.{i}.attention.self.value
    layers.{i}.attention.output: encoder.layer.{i}.attention.output.dense
    layers.{i}.attention.norm.weight:
      - encoder.layer.{i}.attention.output.LayerNorm.weight
      - encoder.layer.{i}.attention.output.LayerNorm.gamma
    layers.{i}.attention.norm.bias:
      - encoder.layer.{i}.attention.output.LayerNorm.bias
      - encoder.layer.{i}.attention.output.LayerNorm.beta
    layers.{i}.ffn.up: encoder.layer.{i}.intermediate.dense
    layers.{i}.ffn.down: encoder.layer.{i}.output.dense
    layers.{i}.ffn.norm.weight:
      - encoder.layer.{i}.output.LayerNorm.weight
      - encoder.layer.{i}.output.LayerNorm.gamma
    layers.{i}.ffn.norm.bias:
      - encoder.layer.{i}.output.LayerNorm.bias
      - encoder.layer.{i}.output.LayerNorm.beta
    head.dense: pooler.dense
    head.output: classifier
  heads:
    question_answering: {head.output: qa_outputs}
    masked_language_model:
      head.dense: cls.predictions.transform.dense
      head.norm.weight: [cls.predictions.transform.LayerNorm.weight, cls.predictions.transform.LayerNorm.gamma]
      head.norm.bias: [cls.predictions.transform.LayerNorm.bias, cls.predictions.transform.LayerNorm.beta]
      head.output.weight: cls.predictions.decoder.weight
      head.output.bias: [cls.predictions.decoder.bias, cls.predictions.bias]
  # Index buffers, and what only pretraining uses.
  ignore: [embeddings.position_ids, embeddings.token_type_ids, pooler.*, cls.*]
examples:
  - {intermediate_size: 40, hidden_act: gelu_new, type_vocab_size: 3, layer_norm_eps: 1e-2}
