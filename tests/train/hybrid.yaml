# What Qwen3.5 and gpt-oss have, in one model. Adam is as in every_kind.yaml.
seq_len: 72
batch_size: 4
dtype: float32
optimizer: {betas: [0, 0.9], eps: 1.0e-2, clip: 0}
log: {every: 1}
checkpoint: {every: 1, keep: 5}
eval: {samples: 2}
wandb: {mode: disabled}
model:
  vocab_size: 97
  hidden_size: 24
  intermediate_size: 32
  num_hidden_layers: 4
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 8
  initializer_range: 0.15
  recurrent_layers: [1, 0, 0, 0]
  sliding_window: [0, 0, 7, 0]
  attention_gate: true
  sink_logits: true
  deltanet: {key_heads: 2, value_heads: 4, key_dim: 64, value_dim: 24}
  moe: {experts: 4, intermediate_size: 8, bias: true, swiglu_limit: 1, shared_intermediate_size: 8, shared_gate: true}
stages:
  - {name: lm, losses: {lm: 1, balance: 0.1}, steps: 1, lr: 0.01}
  - name: warmup
    model: {layers: dsa, indexer_layers: [1, 1, 0, 0], dsa: {budget: 12, heads: 8, head_dim: 8, rope_dim: 4}}
    losses: {kl: 1}
    kl_rows: 30
    steps: 1
    lr: 0.01
  - {name: sparse, attention: sparse, losses: {lm: 1, kl: 0.5}, steps: 1, lr: 0.01}
