# RoBERTa under another name.
model_type: camembert
extends: roberta
config:
  vocab_size: 30522
examples:
  - {intermediate_size: 40, hidden_act: relu, type_vocab_size: 1, layer_norm_eps: 1e-2, pad_token_id: 3}
