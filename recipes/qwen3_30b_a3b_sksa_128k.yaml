# UNTRIED: Qwen3-30B-A3B to C-KSA + S-KSA at 128K, on the schedule published for the dense 4B model.
# For 32 GPUs of 80 GiB or more. Each stage that trains the routers also balances the experts.
extends: qwen3_4b_sksa_128k.yaml
output_dir: runs/qwen3_30b_a3b_sksa_128k
init: Qwen/Qwen3-30B-A3B-Base
parallel: {cp: 8, ep: 8, zero: 1}

stages:
  anneal: &balanced {losses: {lm: 1, balance: 1.0e-3}}
  extend_32k: *balanced
  extend_64k: *balanced
  extend_128k: *balanced
  continue: *balanced
  sparse: {losses: {lm: 1, kl: 1, balance: 1.0e-3}}
