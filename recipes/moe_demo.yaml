# The demo's model with 8 experts in each layer, of which a token takes 2, on a shorter schedule. No network is needed.
# On two ranks, add parallel.ep=2.
extends: demo.yaml
output_dir: runs/moe_demo
seq_len: 512
micro_batch_size: 2
eval: {samples: 16}

model:
  moe: {experts: 8, top_k: 2, intermediate_size: 64}

stages:
  pretrain: {steps: 80, decay: 24, losses: {lm: 1, balance: 0.02}}
  warmup: {steps: 20}
  sparse: {steps: 20, decay: 10, losses: {lm: 1, kl: 1, balance: 0.02}}
