# Every layer kind, loss and stage, with a vocabulary that tp does not divide.
# With beta1 = 0 and no clipping, a checkpoint's first moments are its step's gradients. The large eps keeps
# Adam from blowing rounding errors up to whole steps, so weights can be compared too.
seq_len: 104
batch_size: 4
dtype: float32
optimizer: {betas: [0, 0.9], eps: 1.0e-2, clip: 0}
log: {every: 1}
eval: {samples: 3}
wandb: {mode: disabled}
model:
  vocab_size: 97
  hidden_size: 24
  intermediate_size: 32
  num_hidden_layers: 6
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 8
  initializer_range: 0.15
  attention_bias: true
  rope: {theta: 100}
  # C-KSA is not first: there all summaries are alike, and the pooling scorer has no gradient.
  layers: [ksa, sksa, cksa, dsa, full, dense]
  summary: {window_chunks: 1, group_size: 3, mix_coeff: 0.8}
  sksa: {budget: 16, local_window: 8, heads: 8, head_dim: 8, query_rank: 8, rope_dim: 4}
  dsa: {budget: 12, heads: 8, head_dim: 8, query_rank: 8, rope_dim: 4}
stages:
  - name: distill
    train: [summary, pooling]
    losses: {lm: 1, distill_logits: 2, distill_attention: 3, compress: 4}
    steps: 1
    lr: 0.01
  - {name: lm, steps: 2, anneal_steps: 2, lr: 0.01}
  - {name: warmup, losses: {kl: 1}, kl_rows: 30, steps: 1, lr: 0.01}
  - {name: sparse, attention: sparse, losses: {lm: 1, kl: 0.5}, steps: 2, lr: 0.01, decay: 2}
