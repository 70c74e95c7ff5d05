"""Prints how many compilations the real model has asked for after each of 100 packings, on meta tensors."""

import numpy as np
import torch

from benchmarks.compile_report import specialisations
from sksa_train.model.config import DsaConfig, ModelConfig, SksaConfig, SummaryConfig
from sksa_train.model.context import ForwardContext
from sksa_train.model.decoder import CausalLM
from sksa_train.model.sequence.view import View
from sksa_train.ops.plan import tiles
from sksa_train.ops.runtime.launch import recording

# Three heads per key make tiles of 42 tokens, and odd sizes leave slices unaligned wherever they can be.
SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 4096}
HEADS = {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 6, "qk_norm": False}
INDEXER = {"heads": 3, "head_dim": 6, "rope_dim": 0, "query_rank": 8}
SKSA = ModelConfig(
    **SIZES | HEADS,
    num_hidden_layers=2,
    layers=("cksa", "sksa"),
    summary=SummaryConfig(window_chunks=2, group_size=4),
    sksa=SksaConfig(budget=36, local_window=16, **INDEXER),
)
DSA = ModelConfig(**SIZES | HEADS, num_hidden_layers=1, layers="dsa", dsa=DsaConfig(budget=7, **INDEXER))


def main():
    tiles._GPU_SCRATCH = 2**20  # so that longer packs take several slabs
    rng, meta, seen = np.random.default_rng(0), torch.device("meta"), set()
    with meta:
        decoders = [CausalLM(config, dtype=torch.bfloat16).model for config in (SKSA, DSA)]
    packings = [[200]] * 4 + [[1]] * 4 + [[16]] * 4 + [[2049]] * 4
    packings += [np.exp(rng.uniform(0, 6.5, rng.integers(1, 6))).astype(int) for _ in range(84)]
    for number, lengths in enumerate(packings):
        decoder, sparse = decoders[number % 2], number % 4 < 2
        view = View(lengths, decoder.config.chunk_size, meta)
        tokens = torch.zeros(view.n_text, dtype=torch.long, device=meta)
        with recording() as launches:
            decoder(tokens, ForwardContext(view, sparse=sparse, kl=True), decoder.new_states())[0].sum().backward()
        seen |= specialisations(launches, 90).keys()
        print(len(seen))


if __name__ == "__main__":
    main()
