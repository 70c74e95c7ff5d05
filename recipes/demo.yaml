# A small byte-level C-KSA + S-KSA model, trained from scratch on Python's standard library.
# A late query of its S-KSA layer reads about 100 of 1,024 keys. No network is needed.
output_dir: runs/demo
tokenizer: bytes
data:
  train: python_stdlib
  held_out: python_stdlib_held_out
seq_len: 1024
batch_size: 4
micro_batch_size: 4
recompute: false
compile: false  # compiling would take longer than training
eval: {samples: 32}

model:
  vocab_size: 257
  hidden_size: 128
  intermediate_size: 256
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 32
  rope: {theta: 10000}
  layers: [cksa, sksa]
  summary: {window_chunks: 4, group_size: 8}
  sksa: {budget: 64, local_window: 32, heads: 4, head_dim: 32, query_rank: 64, rope_dim: 16}

stages:
  - {name: pretrain, steps: 200, lr: 4.0e-3, warmup: 20, decay: 60, min_lr: 1.0e-3}
  - name: warmup
    train: [indexer]
    losses: {kl: 1}
    steps: 60
    lr: 5.0e-3
    warmup: 5
  - name: sparse
    attention: sparse
    losses: {lm: 1, kl: 1}
    steps: 60
    lr: 1.0e-3
    warmup: 10
    decay: 40
