# BertModel from transformers, alone or inside a task model. Early checkpoints say gamma and beta.
model_type: bert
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
# Index buffers, and the pretraining heads: none of them feeds the last hidden state.
ignore: [embeddings.position_ids, embeddings.token_type_ids, pooler.*, cls.*]
