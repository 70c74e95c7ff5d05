# Kuaishou's 1.9B KSA + Full model from scratch: 250B tokens at 8K, then length extension to 128K. Not run here.
# The published scripts keep theta at 1e4 and mix_coeff at 1, but the v2 stages expect 1e6 and 0.
# This recipe makes both changes in its 32K stage, so that ksa_1_9b_v2 can start from it.
extends: shared/long_context.yaml
output_dir: runs/ksa_1_9b
tokenizer: Qwen/Qwen3-4B-Base
batch_size: 240

model:
  vocab_size: 151936
  hidden_size: 2048
  intermediate_size: 6144
  num_hidden_layers: 24
  num_attention_heads: 16
  num_key_value_heads: 16
  head_dim: 128
  rope: {theta: 1.0e+4}
  layers: [ksa, ksa, ksa, full]
  summary: {mix_coeff: 1}

stages:
  - {name: pretrain, seq_len: 8192, steps: 127200, lr: 4.0e-4, warmup: 1000, decay: 1000, min_lr: 1.0e-7}
  - <<: &extend {steps: 1600, lr: 1.0e-5, warmup: 100, decay: 100, min_lr: 1.0e-7}
    name: extend_32k
    seq_len: 32768
    model: {rope: {theta: 1.0e+6}}
    anneal_steps: 800
  - {<<: *extend, name: extend_64k, seq_len: 65536}
  - {<<: *extend, name: extend_128k}
