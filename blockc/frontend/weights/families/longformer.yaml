# RoBERTa with windows, and global tokens that have projections of their own.
model_type: longformer
extends: roberta
config:
  vocab_size: 30522
  attention_window: 512
  architectures: null
require:
  attention_mode: [longformer]
harmless: [ignore_attention_mask, onnx_export]
let:
  span: = attention_window if attention_window is number else attention_window[layer]
spec:
  block:
    attention:
      window: = span // 2 + 1
      global_tokens:
        separate: true
        default: = 'first' if 'SequenceClassification' in architectures | string else none
heads:
  question_answering: null  # transformers makes the question's tokens global, which a spec cannot say
layout:
  prefix: longformer.
  map:
    layers.{i}.attention.global_query: encoder.layer.{i}.attention.self.query_global
    layers.{i}.attention.global_key: encoder.layer.{i}.attention.self.key_global
    layers.{i}.attention.global_value: encoder.layer.{i}.attention.self.value_global
examples:
  - {intermediate_size: 40, attention_window: [4, 16, 8], layer_norm_eps: 1e-2, pad_token_id: 3}
