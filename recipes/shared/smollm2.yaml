# SmolLM2-135M on a laptop CPU. The built-in text is code alone: set data.train and data.held_out to text
# like that which the model will read. On a CPU with bf16 instructions, dtype=bfloat16 is faster.
init: HuggingFaceTB/SmolLM2-135M
data:
  train: python_stdlib
  held_out: python_stdlib_held_out
batch_size: 1
recompute: false
compile: false
optimizer: {betas: [0.8, 0.95]}
log: {every: 20}
eval: {samples: 1}
