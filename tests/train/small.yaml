# For tests of resuming and of faults: two layers, nine steps, and schedules that a wrong step would show.
# The large eps keeps Adam from blowing rounding errors up, so that layouts can be compared.
seq_len: 64
batch_size: 2
dtype: float32
backend: torch
compile: false
optimizer: {eps: 1.0e-2, max_skipped: 3}
checkpoint: {every: 2, keep: 9}
log: {every: 1}
eval: {samples: 1}
wandb: {mode: disabled}
model:
  vocab_size: 97
  hidden_size: 16
  intermediate_size: 24
  num_hidden_layers: 2
  num_attention_heads: 2
  num_key_value_heads: 2
  head_dim: 8
  initializer_range: 0.15
  layers: [ksa, full]
  summary: {window_chunks: 1, mix_coeff: 0.5}
  sksa: {budget: 16, local_window: 8, heads: 8, head_dim: 8, query_rank: 8, rope_dim: 4}
stages:
  - {name: lm, steps: 4, anneal_steps: 3, lr: 0.02, warmup: 2, start_lr: 0.005}
  - {name: warmup, model: {layers: [ksa, sksa]}, losses: {kl: 1}, steps: 2, lr: 0.02}
  - {name: sparse, attention: sparse, losses: {lm: 1, kl: 1}, steps: 3, lr: 0.01, indexer_lr: 0.03, decay: 3}
