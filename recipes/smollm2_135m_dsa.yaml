# SmolLM2-135M with DSA in every layer. Only the indexers train.
extends: shared/smollm2_retrofit.yaml
output_dir: runs/smollm2_135m_dsa
model:
  layers: dsa
