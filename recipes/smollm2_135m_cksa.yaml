# A taste of dense to KSA to C-KSA on SmolLM2-135M, far too short to give a model worth keeping.
# It does not anneal mix_coeff, so it can be evaluated and continued but has no export.
extends: shared/smollm2.yaml
output_dir: runs/smollm2_135m_cksa
seq_len: 512
model:
  layers: ([ksa]*3+[full])*7+[ksa,full]
  summary: {mix_coeff: 1, window_chunks: 8, group_size: 4}

stages:
  - name: distill
    train: [summary]
    losses: {lm: 1, distill_logits: 5, distill_attention: 5}
    steps: 40
    lr: 5.0e-3
    warmup: 3
    decay: 20
  - name: compress
    model: {layers: "([cksa]*3+[full])*7+[cksa,full]"}
    train: [pooling]
    losses: {lm: 1, compress: 5}
    steps: 8
    lr: 1.0e-3
