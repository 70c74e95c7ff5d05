# Qwen3-4B to C-KSA + S-KSA at 128K, on the published budget of 85B + 28.5B tokens. Not run here.
extends: shared/sksa_pipeline.yaml
output_dir: runs/qwen3_4b_sksa_128k
init: Qwen/Qwen3-4B-Base
model:
  summary: {mix_coeff: 1, group_size: 32}
