# UNTRIED: the same conversion in 20B tokens, length extension and sparse training included.
# Nobody has published a result on so few. Evaluate each stage's last checkpoint before you pay for the next.
extends: qwen3_4b_sksa_128k.yaml
output_dir: runs/qwen3_4b_sksa_128k_20b
stages:
  distill: {steps: 500, warmup: 50}
  anneal: {steps: 2400, anneal_steps: 1200}
  extend_32k: {steps: 700}
  extend_64k: {steps: 500}
  extend_128k: {steps: 500}
  compress: {steps: 400, warmup: 50}
  continue: {steps: 400, lr: 3.0e-5, warmup: 100}
  warmup: {steps: 500, warmup: 50}
  sparse: {steps: 320}
