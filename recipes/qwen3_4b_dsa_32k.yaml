# UNTRIED: Qwen3-4B to DSA at its own length of 32K, with the published warm-up on sampled rows and 10B tokens of sparse training.
extends: llama3_8b_dsa_128k.yaml
output_dir: runs/qwen3_4b_dsa_32k
init: Qwen/Qwen3-4B-Base
seq_len: 32768
stages:
  warmup: {batch_size: 64, kl_rows: auto}
  sparse: {batch_size: 128, steps: 2400}
