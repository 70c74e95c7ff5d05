# Kuaishou's pipeline from a dense model to three C-KSA layers for each S-KSA layer, with the published
# chunk, window and indexer, which are the defaults. Unlike the published runs, gradients are clipped by
# norm, norms get no weight decay, and packed documents are hidden from each other.
extends: long_context.yaml
model:
  layers: [ksa, ksa, ksa, full]
  sksa: {start: random, kl_on_sinks: true}  # as published; without this line indexers learn in fewer updates

stages:
  # Dense to KSA. The losses and the total of 85B tokens are published; this split and these rates are not.
  - name: distill
    train: [summary]
    losses: {lm: 1, distill_logits: 5, distill_attention: 5}
    seq_len: 8192
    batch_size: 256
    steps: 2400
    lr: 1.0e-3
    warmup: 100
  - {name: anneal, seq_len: 8192, batch_size: 256, steps: 14400, anneal_steps: 7200, lr: 3.0e-5, warmup: 200}
  - &extend {name: extend_32k, seq_len: 32768, batch_size: 128, steps: 2400, lr: 1.0e-5, warmup: 100, decay: 100, min_lr: 1.0e-7}
  - {<<: *extend, name: extend_64k, seq_len: 65536, batch_size: 64}
  - {<<: *extend, name: extend_128k, seq_len: 131072, batch_size: 32, steps: 7100}

  # KSA to C-KSA and S-KSA, as published: 28.5B tokens.
  - name: compress
    model: {layers: [cksa, cksa, cksa, full]}
    train: [pooling]
    losses: {lm: 1, compress: 5}
    steps: 1600
    lr: 1.0e-4
    warmup: 200
    start_lr: 1.0e-6
  - {name: continue, steps: 800, lr: 1.0e-4, warmup: 400, start_lr: 1.0e-6}
  - name: warmup
    model: {layers: [cksa, cksa, cksa, sksa]}
    train: [indexer]
    losses: {kl: 1}
    kl_rows: all
    steps: 4400
    lr: 1.0e-3
    warmup: 200
    start_lr: 1.0e-6

  # The published models had no sparse training.
  - {name: sparse, attention: sparse, losses: {lm: 1, kl: 1}, steps: 0, lr: 1.0e-5, indexer_lr: 1.0e-4, warmup: 50}
