# Llama 3.1 8B to DSA with DeepSeek-V3.2's two stages: 2.1B tokens of warm-up, then 944B of sparse training.
# The schedule and the budget of 2,048 keys are published; the indexer's size is ours. Not run here.
extends: shared/long_context.yaml
output_dir: runs/llama3_8b_dsa_128k
init: meta-llama/Llama-3.1-8B
model:
  layers: dsa
  # As published; without the next line indexers learn in fewer updates.
  dsa: {local_window: 0, sink_tokens: 0, start: random, kl_on_sinks: true}

stages:
  - {name: warmup, train: [indexer], losses: {kl: 1}, kl_rows: all, batch_size: 16, steps: 1000, lr: 1.0e-3}
  - {name: sparse, attention: sparse, losses: {lm: 1, kl: 1}, batch_size: 480, steps: 15000, lr: 7.3e-6}
