# UNTRIED: GLM-4.7-Flash to DSA at 128K, with an indexer in every other layer. The export is a stock glm_moe_dsa model.
# The warm-up is DeepSeek-V3.2's, on sampled rows; the 10B tokens of sparse training are ours. For 32 GPUs of 80 GiB.
extends: shared/long_context.yaml
output_dir: runs/glm_4_7_flash_dsa
init: zai-org/GLM-4.7-Flash
parallel: {cp: 8, ep: 8}
model:
  layers: dsa
  indexer_layers: "[1, 0] * 23 + [1]"

stages:
  - {name: warmup, train: [indexer], losses: {kl: 1}, batch_size: 16, steps: 1000, lr: 1.0e-3, warmup: 50}
  - {name: sparse, attention: sparse, losses: {lm: 1, kl: 1, balance: 1.0e-4}, steps: 2400, lr: 7.3e-6, warmup: 50}
