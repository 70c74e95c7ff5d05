# Every S-KSA stage on a tiny model, in seconds and with no network.
# Valid for tp and dp of 1 or 2, and any cp up to 4.
output_dir: runs/smoke
tokenizer: bytes
dtype: float32
data:
  train: python_stdlib
  held_out: python_stdlib_held_out
seq_len: 128
batch_size: 2
log: {every: 1}
eval: {samples: 2}

model:
  vocab_size: 257
  hidden_size: 32
  intermediate_size: 64
  num_hidden_layers: 3
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 8
  rope: {theta: 10000}
  summary: {window_chunks: 2, group_size: 4}
  sksa: {budget: 32, local_window: 16, heads: 4, head_dim: 16, query_rank: 16, rope_dim: 8}

stages:
  - {name: dense, steps: 3, lr: 1.0e-2}
  - name: distill
    model: {layers: [ksa, ksa, full], summary: {mix_coeff: 1}}
    train: [summary]
    losses: {lm: 1, distill_logits: 5, distill_attention: 5}
    steps: 2
    lr: 1.0e-3
  - {name: anneal, steps: 2, anneal_steps: 2, lr: 3.0e-3}
  - name: compress
    model: {layers: [cksa, cksa, full]}
    train: [pooling]
    losses: {lm: 1, compress: 5}
    steps: 2
    lr: 1.0e-3
  - {name: continue, steps: 3, lr: 3.0e-3}
  - name: warmup
    model: {layers: [cksa, cksa, sksa]}
    train: [indexer]
    losses: {kl: 1}
    steps: 4
    lr: 1.0e-2
  - name: sparse
    attention: sparse
    losses: {lm: 1, kl: 1}
    steps: 4
    lr: 3.0e-3
