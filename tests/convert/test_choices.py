"""What a conversion derives: its samples, its recipe and its budget."""

from fractions import Fraction

import numpy as np
import pytest

from sksa_train.convert.derive import budgets, derive_recipe, indexer_layers, training_stages
from sksa_train.convert.samples import Wanted, choose_length, write_samples
from sksa_train.convert.search import Loss, cheapest
from sksa_train.data.corpus import Corpus, write_corpus
from sksa_train.data.tokenizer import load_tokenizer
from sksa_train.families.registry import read_config
from sksa_train.hf.sources import open_source
from sksa_train.recipe.schema import Recipe
from sksa_train.recipe.validation import validated
from sksa_train.train.planning.job import plan_job
from tests.families.cases import CASES, write_config


def published(case, folder):
    write_config(folder, CASES[case].published)
    return open_source(folder).config


# MLA has sizes of its own, and recurrent layers take no summary rows.
GROUPED = [name for name, case in CASES.items() if "v0.1" not in name and not read_config(case.file).mla]


@pytest.mark.parametrize(
    ("case", "method"),
    [*((x, "dsa") for x in GROUPED), *((x, "sksa") for x in GROUPED if not CASES[x].recurrent_layers)],
)
def test_a_published_model_gets_indexers_that_start_from_it_and_add_a_tenth_to_its_cache(case, method, tmp_path):
    config = published(case, tmp_path)
    paths = {"output_dir": str(tmp_path / "run"), "init": str(tmp_path), "data": {"train": "text"}}
    job = plan_job(validated(Recipe, paths | derive_recipe(config, method, 32768, None, 90)))
    final = job.final_config
    indexer = getattr(final, method)
    assert indexer.start == "backbone" and indexer.head_dim <= 128 and job.last_step == 90
    assert [stage.seq_len for stage in job.stages] == [8192, 32768] and job.stages[0].trained == {"indexer"}
    keys_and_values = 2 * final.num_key_value_heads * final.head_dim * len(final.routed_layers)
    assert len(final.indexers) * indexer.head_dim / indexer.block_size <= 0.1 * keys_and_values


def test_only_neighbours_with_the_same_rope_share_an_indexer(tmp_path):
    assert indexer_layers(published("Qwen2.5-7B", tmp_path / "a")) == [1, 0, 0] * 9 + [1]
    assert indexer_layers(published("SmolLM3-3B", tmp_path / "b")) == [1, 0, 0, 1] * 9
    assert set(indexer_layers(published("Gemma-3-27B", tmp_path / "c"))) == {1}
    assert indexer_layers(published("Qwen3.5-9B", tmp_path / "d"))[3::4] == [1, 0] * 4
    assert indexer_layers(published("gpt-oss-20b", tmp_path / "e"))[1::2] == [1, 0, 0] * 4


def test_the_cheapest_budget_within_the_margin_is_found_in_few_trials():
    ladder, tried = budgets(8192), []
    assert ladder == [256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096]

    def loss_at(budget):
        tried.append(budget)
        return Loss(900 / budget, 0.5)

    assert cheapest(ladder, loss_at, 2)[0] == 768, "512 loses under 2%, but not with the spread"
    assert len(tried) <= 4
    assert cheapest(ladder, loss_at, 0.1) == (4096, Loss(900 / 4096, 0.5))
    assert Loss.of(np.log([1.01, 1.03]), np.zeros(2)) == pytest.approx((2, 2**0.5))


def test_inputs_share_the_samples_and_a_small_one_is_made_up_for(tmp_path):
    corpora, random = {}, np.random.default_rng(0)
    for name, token, lengths in (("large", 1, [5000, 30, 9000]), ("equal", 2, [6400]), ("small", 3, [130, 70])):
        write_corpus(
            tmp_path / name, (np.where(np.arange(n) % 64, random.integers(256, size=n), token) for n in lengths), 257
        )
        corpora[Corpus(str(tmp_path / name))] = Fraction(1, 3)
    assert [choose_length(corpora, None, limit) for limit in (1000, 10**6)] == [960, 2240]
    assert write_samples(corpora, 64, Wanted(25, 4), load_tokenizer("bytes"), 257, tmp_path / "out") == (25, 4)
    rows = {x: Corpus(f"{tmp_path}/out/{x}").tokens[::64] for x in ("train", "choice", "held_out")}
    assert np.bincount(np.concatenate(list(rows.values()))).tolist() == [0, 15, 15, 3]
    assert {1, 2} <= set(rows["choice"]) & set(rows["held_out"])


def test_a_few_longer_documents_do_not_rule_out_the_rest(tmp_path):
    write_corpus(tmp_path / "text", (np.ones(n, int) for n in [1900] * 100 + [2100] * 8), 257)
    corpora = {Corpus(str(tmp_path / "text")): Fraction(1)}
    assert [choose_length(corpora, asked, 8192) for asked in (None, 2048)] == [1856, 2048]


def test_short_samples_divide_the_length_and_have_its_longrope_factors(tmp_path):
    def first_lengths(case):
        config = published(case, tmp_path / case)
        return [training_stages(config, n, 90)[0].get("seq_len", n) for n in (4096, 6144, 8192, 10000, 16384)]

    assert first_lengths("Qwen2.5-7B") == [2048, 2048, 2048, 5000, 4096]
    assert first_lengths(next(x for x in CASES if "Phi" in x and "longrope" in str(CASES[x].published))) == [
        2048,
        6144,
        8192,
        5000,
        8192,
    ]
