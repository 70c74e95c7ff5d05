# UNTRIED: 10B more tokens for DeepSeek-V3.2 at 128K, in which its indexers go on learning from the attention.
# The rate is that of its published sparse stage. For 512 GPUs of 80 GiB.
extends: shared/long_context.yaml
output_dir: runs/deepseek_v32_continue
init: deepseek-ai/DeepSeek-V3.2
parallel: {cp: 32, tp: 2, ep: 256}

stages:
  - {name: sparse, attention: sparse, losses: {lm: 1, kl: 1, balance: 1.0e-4}, steps: 2400, lr: 7.3e-6, warmup: 50}
