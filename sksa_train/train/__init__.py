"""Running a job: its stages, their batches and losses, and the engine that updates the weights."""

import os

import torch

# Left to find this out on import, DeepSpeed warns about it on every rank.
if not torch.cuda.is_available():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
