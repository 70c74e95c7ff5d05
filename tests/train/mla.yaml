# MLA with sigmoid routing: dense, then warm-up and sparse training with shared routes. Adam is as in every_kind.yaml.
seq_len: 72
batch_size: 4
dtype: float32
optimizer: {betas: [0, 0.9], eps: 1.0e-2, clip: 0, selection_bias_rate: 0.0078125}
log: {every: 1}
checkpoint: {every: 1, keep: 5}
eval: {samples: 2}
wandb: {mode: disabled}
model:
  vocab_size: 97
  hidden_size: 24
  intermediate_size: 32
  num_hidden_layers: 3
  num_attention_heads: 4
  num_key_value_heads: 4
  head_dim: 12
  qk_norm: false
  initializer_range: 0.15
  attention_bias: true
  rope: {theta: 100}
  mla: {kv_rank: 20, query_rank: 16, rope_dim: 4, value_dim: 6}
  moe: {experts: 8, intermediate_size: 8, layers: [0, 1, 1], scoring: sigmoid, groups: 4, top_groups: 2,
        routed_scale: 2.5, shared_intermediate_size: 8}
stages:
  - {name: lm, losses: {lm: 1, balance: 0.1}, steps: 1, lr: 0.01}
  - name: warmup
    model: {layers: dsa, indexer_layers: [1, 0, 1], dsa: {budget: 12, heads: 8, head_dim: 8, rope_dim: 4}}
    losses: {kl: 1}
    kl_rows: 30
    steps: 1
    lr: 0.01
  - {name: sparse, attention: sparse, losses: {lm: 1, kl: 0.5}, steps: 2, lr: 0.01}
