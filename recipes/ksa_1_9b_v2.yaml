# The three published v2 stages, which turn the 1.9B KSA + Full model into C-KSA + S-KSA. Not run here.
extends: shared/sksa_pipeline.yaml
output_dir: runs/ksa_1_9b_v2
init: runs/ksa_1_9b  # or a KSA-format folder
model:
  summary: {group_size: 128}
stages:
  distill: {steps: 0}
  anneal: {steps: 0}
  extend_32k: {steps: 0}
  extend_64k: {steps: 0}
  extend_128k: {steps: 0}
