# SmolLM2-135M with S-KSA in every layer. Only the indexers train.
extends: shared/smollm2_retrofit.yaml
output_dir: runs/smollm2_135m_sksa
model:
  layers: sksa
  sksa: {block_size: 2}
stages:
  warmup: {lr: 1.5e-3, start_lr: 5.0e-4}  # at twice this, one layer's ReLUs all died
