import torch

from tests.hf.models import random_ids
from tests.serve.engine.engines import assert_same_as, engine, generate, prompts_of


def test_a_model_that_transformers_trained_and_saved_is_served(every_kind, tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(every_kind, trust_remote_code=True, indexer_kl_weight=1.0)
    ids = random_ids(2, 60)
    model.train()(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.01).step()
    model.config.use_cache = False  # as `Trainer` leaves it
    model.save_pretrained(tmp_path)
    with engine(tmp_path) as llm:
        assert_same_as(model.eval(), generate(llm, prompts_of(70, 21), 6))
