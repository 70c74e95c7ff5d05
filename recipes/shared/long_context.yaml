# What the cluster-scale recipes share. They start from nodes of 8 GPUs; `sksa-train plan` compares layouts.
data:  # placeholders: set them to prefixes that `sksa-train prepare` wrote, or to mixture lists
  train: data/train
  held_out: data/held_out
seq_len: 131072
batch_size: 32
parallel: {cp: 8}
checkpoint: {every: 200}
eval: {every: 200}
