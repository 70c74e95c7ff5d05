# UNTRIED: Qwen3.5-9B to DSA at 128K. Its 8 attention layers share 4 indexers, and its 24 recurrent ones stay as they are.
# The warm-up is DeepSeek-V3.2's, on sampled rows; the 10B tokens of sparse training are ours. For 8 GPUs of 80 GiB.
extends: shared/long_context.yaml
output_dir: runs/qwen3_5_9b_dsa
init: Qwen/Qwen3.5-9B
parallel: {cp: 4}
model:
  layers: dsa
  indexer_layers: "[1, 1, 1, 1, 0, 0, 0, 0] * 4"

stages:
  - {name: warmup, train: [indexer], losses: {kl: 1}, batch_size: 16, steps: 1000, lr: 1.0e-3, warmup: 50}
  - {name: sparse, attention: sparse, losses: {lm: 1, kl: 1}, steps: 2400, lr: 7.3e-6, warmup: 50}
