# RoBERTa and XLM-R: BERT, with positions that start after the padding token's id.
model_type: [roberta, xlm-roberta]
extends: bert
config:
  vocab_size: 50265
  pad_token_id: 1
spec:
  positions: {offset: = pad_token_id + 1}
  limits: {sequence: = max_position_embeddings - pad_token_id - 1}
heads:
  masked_language_model: {dense: {activation: gelu}}
layout:
  prefix: roberta.
  map:
    head.dense: classifier.dense
    head.output: [classifier.out_proj, classifier]
  heads:
    masked_language_model:
      head.dense: lm_head.dense
      head.norm: lm_head.layer_norm
      head.output.weight: lm_head.decoder.weight
      head.output.bias: [lm_head.decoder.bias, lm_head.bias]
  ignore: [lm_head.*]
examples:
  - {intermediate_size: 40, hidden_act: relu, type_vocab_size: 1, layer_norm_eps: 1e-2, pad_token_id: 3}
