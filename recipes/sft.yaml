# Supervised fine-tuning of a converted model, on chats that `prepare` has read. Set `init`, `steps` and `seq_len`.
# The backbone learns the answers through sparse attention, and the KL makes the indexers follow it.
output_dir: runs/sft
init: runs/converted/export
data:
  train: data/chats
seq_len: 8192
batch_size: 8
optimizer: {weight_decay: 0}
stages:
  - name: sft
    losses: {lm: 1, kl: 1}
    attention: sparse
    steps: 200
    lr: 2.0e-5
    indexer_lr: 1.0e-4
    warmup: 10
    start_lr: 2.0e-6
    decay: 100
    min_lr: 2.0e-6
