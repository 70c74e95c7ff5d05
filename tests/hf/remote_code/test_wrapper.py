"""The `transformers` model. The cache-free forward of the package's own model is the reference."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import sksa_train
from sksa_train.hf.export.writer import export_model
from sksa_train.hf.remote_code.modeling_sksa import SksaForCausalLM
from tests.hf.models import ModelSource, random_ids, random_model

pytestmark = pytest.mark.xdist_group("wrapper")
GREEDY = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}


@pytest.fixture(scope="module")
def reference():
    return random_model()


@pytest.fixture(scope="module")
def model(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wrapper") / "export"
    export_model(ModelSource(reference), folder, verify=False)
    return SksaForCausalLM.from_pretrained(folder)


def greedy(reference, ids, count=12):
    for _ in range(count):
        ids = torch.cat([ids, reference(ids[None]).logits[0, -1:].argmax(1)])
    return ids[-count:]


def test_forward_gives_all_logits_a_loss_and_gradients(model, reference):
    ids = random_ids(2, 45)
    labels = ids.masked_fill(torch.arange(45) < 5, -100)
    out, expected = model(ids, labels=labels), reference(ids).logits
    torch.testing.assert_close(out.logits, expected)
    torch.testing.assert_close(out.loss, F.cross_entropy(expected[:, :-1].flatten(0, 1), labels[:, 1:].flatten()))
    (gradient,) = torch.autograd.grad(out.loss, model.model.embed_tokens.weight)
    assert gradient[-1].any(), "the summary embedding trains"


def test_a_returned_cache_continues_and_changes_no_gradient(model, reference):
    ids = random_ids(1, 45)
    first = model(ids[:, :30])
    table, uncached = model.model.embed_tokens.weight, model(ids[:, :30], use_cache=False)
    gradients = [torch.autograd.grad(out.logits.square().mean(), table) for out in (first, uncached)]
    torch.testing.assert_close(*gradients)
    second = model(ids[:, 30:], past_key_values=first.past_key_values)
    torch.testing.assert_close(second.logits, reference(ids).logits[:, 30:], rtol=0, atol=2e-4)


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 11}])
def test_greedy_generation_of_a_left_padded_batch(model, reference, options):
    ids, mask = random_ids(3, 50), torch.arange(50) >= torch.tensor([[0], [13], [49]])
    out = model.generate(ids, attention_mask=mask.long(), **GREEDY, **options)
    for row, real in enumerate(mask):
        assert out[row, 50:].equal(greedy(reference, ids[row, real]))


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_generation_resumes_from_its_own_cache(model, reference):
    ids = random_ids(1, 30)
    first = model.generate(ids, return_dict_in_generate=True, **GREEDY)
    longer = torch.cat([first.sequences, ids[:, :5]], 1)
    second = model.generate(longer, past_key_values=first.past_key_values, **GREEDY)
    assert second[0, -12:].equal(greedy(reference, longer[0]))


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True}], ids=["beams", "sampling"])
def test_the_cache_changes_no_search(model, options):
    ids, mask = random_ids(2, 37), (torch.arange(37) >= torch.tensor([[0], [6]])).long()
    results = []
    for use_cache in (True, False):
        torch.manual_seed(0)
        settings = GREEDY | options | {"use_cache": use_cache, "num_return_sequences": 2}
        results.append(model.generate(ids, attention_mask=mask, **settings))
    assert results[0].equal(results[1]) and not results[0][0].equal(results[0][1])


def test_save_pretrained_writes_the_same_format(model, reference, tmp_path):
    model.save_pretrained(tmp_path)
    ids = random_ids(1, 60)
    assert sksa_train.load_model(tmp_path)(ids).logits.equal(reference(ids).logits)


def test_what_would_be_ignored_is_refused(model):
    ids = random_ids(1, 6)
    for options, message in [
        ({"position_ids": torch.tensor([[0, 1, 2, 7, 8, 9]])}, "consecutive"),
        ({"inputs_embeds": torch.zeros(1, 6, 32)}, "either input_ids or inputs_embeds"),
        ({"output_attentions": True}, "output_attentions"),
        ({"sparse": False}, "sksa_apply_sparse_attention=False"),
        ({"attention_mask": torch.ones(1, 1, 6, 6)}, "attention_mask"),
        ({"past_key_values": transformers.DynamicCache()}, "DynamicCache"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(ids, **options)
    with pytest.raises(ValueError, match="assisted"):
        model.generate(ids, prompt_lookup_num_tokens=2, **GREEDY)


def test_overrides_for_a_longer_context_keep_the_trained_model(model, reference):
    scaling = {"rope_type": "linear", "factor": 4.0}
    longer = SksaForCausalLM.from_pretrained(model.name_or_path, rope_parameters=scaling, max_position_embeddings=2**20)
    config = longer.model.config
    assert (config.rope.theta, config.rope.factor) == (reference.config.rope.theta, 4)
    assert [x.pattern for x in config.layer_specs] == [x.pattern for x in reference.config.layer_specs]


def test_an_override_turns_the_indexers_off(model, reference):
    dense, ids = (
        SksaForCausalLM.from_pretrained(model.name_or_path, sksa_apply_sparse_attention=False),
        random_ids(1, 90),
    )
    torch.testing.assert_close(dense(ids).logits, reference(ids, sparse=False).logits)
    assert not torch.allclose(dense(ids).logits, model(ids).logits, atol=1e-3)


def test_a_mask_that_numbers_documents_is_refused(model):
    ids, ones = random_ids(1, 8), torch.ones(1, 8, dtype=torch.long)
    with pytest.raises(ValueError, match="attention_mask must hold 0 and 1"):
        model(ids, attention_mask=ones + (torch.arange(8) > 3))


def test_autocast_changes_no_route(model):
    ids = random_ids(1, 120)
    with torch.autocast("cpu"):
        routes = model(ids, return_routes=True).routes
    torch.testing.assert_close(routes, model(ids, return_routes=True).routes)
