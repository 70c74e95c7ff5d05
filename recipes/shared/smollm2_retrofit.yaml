# A cheap retrofit: every layer gets an indexer, and the backbone stays as it is.
extends: smollm2.yaml
seq_len: 2048

# A query sees 192 selected keys, 4 of them sinks, and a window of 64.
model:
  sksa: &indexer
    budget: 192
    local_window: 64
    sink_tokens: 4
    heads: 3
    head_dim: 104
    query_rank: 256
    rope_dim: 32
  dsa: *indexer

stages:
  - {name: warmup, train: [indexer], losses: {kl: 1}, steps: 60, lr: 3.0e-3, warmup: 3, start_lr: 1.0e-3, decay: 30}
