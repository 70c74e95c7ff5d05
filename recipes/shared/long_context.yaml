# What the cluster-scale recipes share. `sksa-train plan` suggests a parallel layout for each.
data:  # placeholders: set them to prefixes that `sksa-train prepare` wrote, or to mixture lists
  train: data/train
  held_out: data/held_out
seq_len: 131072
batch_size: 32
checkpoint: {every: 200}
eval: {every: 200}
