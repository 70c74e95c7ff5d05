# step_00000002 was written from this recipe in format version 2. expected.json has what that
# run logged afterwards. Later releases must open and resume it, so never write these files again.
output_dir: run
data: {train: corpus}
seq_len: 64
batch_size: 2
dtype: float32
backend: torch
compile: false
optimizer: {eps: 1.0e-3}
checkpoint: {every: 2, keep: 3}
log: {every: 1}
wandb: {mode: disabled}
model:
  vocab_size: 11
  hidden_size: 8
  intermediate_size: 8
  num_hidden_layers: 1
  num_attention_heads: 2
  num_key_value_heads: 1
  head_dim: 8
  initializer_range: 0.4
  layers: [sksa]
  sksa: {budget: 16, local_window: 8, heads: 4, head_dim: 8, query_rank: 4, rope_dim: 4}
stages:
  - {name: warmup, losses: {kl: 1}, steps: 4, lr: 0.05, kl_rows: all}
  - {name: sparse, attention: sparse, losses: {lm: 1, kl: 1}, steps: 2, lr: 0.01, seq_len: 96}
