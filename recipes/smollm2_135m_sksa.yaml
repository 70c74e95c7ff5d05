# SmolLM2-135M with S-KSA in every layer. Only the indexers train.
extends: shared/smollm2_retrofit.yaml
output_dir: runs/smollm2_135m_sksa
model:
  layers: sksa
  sksa: {block_size: 2}
