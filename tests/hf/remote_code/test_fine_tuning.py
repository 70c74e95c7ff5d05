"""An export under `Trainer`, PEFT and TRL. The references are the package's own model and its trainer's objective."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import sksa_train
from sksa_train.hf.export.writer import export_model
from sksa_train.model.context import ForwardContext
from sksa_train.model.sequence.view import View
from sksa_train.recipe.schema import LossWeights
from sksa_train.train.batches import _count
from sksa_train.train.losses.objective import Objective, Request
from tests.hf.models import ModelSource, random_ids, random_model
from tests.manual import DOCS, blocks

pytestmark = pytest.mark.xdist_group("fine_tuning")
SHAPE = {
    "layers": ["cksa", "sksa", "dsa", "sksa"],
    "num_hidden_layers": 4,
    "indexer_layers": [1, 1, 1, 0],
    "tie_word_embeddings": True,
    "moe": {"experts": 4, "top_k": 2, "intermediate_size": 16, "layers": [0, 1, 0, 0]},
}
QUIET = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
# One step of this moves each weight by minus its gradient.
ONE_STEP = QUIET | {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "bf16": False}
CLOSE = {"rtol": 1e-3, "atol": 2e-5}
DOCUMENTS = [row[:length].tolist() for row, length in zip(random_ids(3, 70), (70, 45, 53), strict=True)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fine_tuning") / "export"
    export_model(ModelSource(random_model(**SHAPE)), folder, verify=False)
    made = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=made, eos_token="<end>").save_pretrained(folder)
    return folder


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def our_trainers_gradients(*micro_batches, kl):
    """The loss and gradients of micro-batches that each weigh their share of the targets, in an export's names."""
    model, total = random_model(**SHAPE).requires_grad_(), 0
    n_targets = sum(len(x) - 1 for documents in micro_batches for x in documents)
    for documents in micro_batches:
        lengths = np.array([len(x) for x in documents])
        labels = np.concatenate([[*x[1:], -100] for x in documents])
        pack = SimpleNamespace(tokens=np.concatenate(documents), labels=labels, lengths=lengths)
        pack.n_targets = int((labels >= 0).sum())
        context = ForwardContext(View(lengths, model.config.chunk_size, torch.device("cpu")))
        request = Request(context, LossWeights(lm=1, kl=kl), _count([pack], model), measure=False)
        total = total + Objective(model)(pack, request, {}) * pack.n_targets / n_targets
    total.backward()
    found = gradients(model)
    rows = found["model.embed_tokens.weight"], found.pop("model.summary_embedding")[None]
    return total.item(), found | {"model.embed_tokens.weight": torch.cat(rows)}


def assert_one_step(trainer, expected):
    before = {name: x.detach().clone() for name, x in trainer.model.named_parameters()}
    loss = trainer.train().training_loss
    moved = {name: before[name] - x.detach() for name, x in trainer.model.named_parameters()}
    assert_close(moved, {name: expected.get(name, torch.zeros_like(x)) for name, x in before.items()}, **CLOSE)
    return loss


def test_packed_documents_are_each_read_alone(folder):
    model, (a, b, c) = load(folder), map(torch.tensor, DOCUMENTS)
    ids = torch.stack([torch.cat([a, b]), F.pad(torch.cat([c, b]), (17, 0))])
    positions = torch.tensor([[*range(70), *range(45)], [1] * 17 + [*range(53), *range(45)]])
    mask = torch.arange(115) >= torch.tensor([[0], [17]])
    reference = random_model(**SHAPE)
    expected = torch.cat([reference(x[None]).logits[0] for x in (a, b, c, b)])
    assert_close(model(ids, mask, positions).logits[mask], expected, **CLOSE)
    assert_close(model(ids[:1], position_ids=positions[:1]).logits[0], expected[:115], **CLOSE)
    with pytest.raises(ValueError, match="use_cache=False"):
        model(ids, mask, positions, use_cache=True)


def test_the_backbone_takes_embeddings_and_gives_hidden_states(folder):
    model, reference, ids, seen = load(folder), random_model(**SHAPE), random_ids(1, 45), []
    for layer in reference.model.layers:
        layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][None, :45]))
    reference.model.norm.register_forward_hook(lambda _, inputs, out: seen.append(out[None, :45]))
    logits, embedded = reference(ids).logits, model.get_input_embeddings()(ids)
    out = model.base_model(inputs_embeds=embedded, output_hidden_states=True, use_cache=False)
    assert_close([*out.hidden_states, out.last_hidden_state], [*seen, seen[-1]], **CLOSE)
    out = model(inputs_embeds=embedded, output_hidden_states=True, logits_to_keep=2)
    assert_close([*out.hidden_states, out.logits], [*seen, logits[:, -2:]], **CLOSE)
    greedy = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0, "attention_mask": torch.ones_like(ids)}
    assert model.generate(inputs_embeds=embedded, **greedy).equal(model.generate(ids, **greedy)[:, 45:])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient_under_dropout(folder, reentrant):
    settings = LoraConfig(target_modules="all-linear", lora_dropout=0.3, init_lora_weights=False)
    model, ids, results, calls = get_peft_model(load(folder, indexer_kl_weight=1), settings), random_ids(2, 45), [], []
    model.get_decoder().layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(2):
        torch.manual_seed(0)
        model.train().zero_grad()
        model(ids, labels=ids).loss.backward()
        results.append(gradients(model))
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert len(calls) == 3 and results[0].keys() == {name for name, x in model.named_parameters() if x.requires_grad}
    assert_close(*results)


@pytest.mark.parametrize("kl", [0, 0.5])
@pytest.mark.parametrize("library", ["transformers", "trl"])
def test_an_accumulated_update_is_our_trainers(folder, tmp_path, library, kl):
    model, rows = load(folder, indexer_kl_weight=kl), [{"input_ids": x, "labels": x} for x in DOCUMENTS]
    options = ONE_STEP | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    if library == "trl":
        settings = SFTConfig(tmp_path, trust_remote_code=True, **options)
        trainer = SFTTrainer(model, settings, train_dataset=Dataset.from_list(rows))
    else:
        trainer = Trainer(model, TrainingArguments(tmp_path, **options), train_dataset=rows)
    expected_loss, expected = our_trainers_gradients(*([x] for x in DOCUMENTS), kl=kl)
    loss = assert_one_step(trainer, expected)
    if library == "transformers" or not kl:  # TRL shows its own loss alone.
        assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert {x.requires_grad for name, x in model.named_parameters() if "indexer" in name} == {bool(kl)}


@pytest.mark.parametrize(
    "layout", [{}, {"packing": True, "max_length": 128}, {"padding_free": True, "max_length": None}]
)
def test_trls_padding_and_packing_change_no_update(folder, tmp_path, layout):
    settings = SFTConfig(tmp_path, trust_remote_code=True, pad_to_multiple_of=128, **ONE_STEP, **layout)
    data = Dataset.from_dict({"input_ids": DOCUMENTS})
    trainer = SFTTrainer(load(folder, indexer_kl_weight=1), settings, train_dataset=data)
    assert_one_step(trainer, our_trainers_gradients(DOCUMENTS, kl=1)[1])


def test_a_loss_of_the_users_own_trains_the_indexers_too(folder):
    model, ids = load(folder, indexer_kl_weight=0.5).train(), torch.tensor(DOCUMENTS[:1])
    F.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:]).backward()
    assert_close(gradients(model), our_trainers_gradients(DOCUMENTS[:1], kl=0.5)[1], **CLOSE)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_trainer_evaluates_the_next_tokens_without_the_kl(folder, tmp_path, smoothing):
    ids, settings = torch.tensor(DOCUMENTS[0]), TrainingArguments(tmp_path, label_smoothing_factor=smoothing, **QUIET)
    out = Trainer(load(folder, indexer_kl_weight=1), settings).predict([{"input_ids": ids, "labels": ids}])
    logits = random_model(**SHAPE)(ids[None]).logits
    expected = F.cross_entropy(logits[0, :-1], ids[1:], label_smoothing=smoothing)
    assert out.metrics["test_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert_close(torch.tensor(out.predictions), logits, **CLOSE)


def test_lora_adapts_only_the_backbones_projections(folder):
    def targets(**settings):
        model = get_peft_model(load(folder), LoraConfig(**settings))
        return {
            name.partition(".lora_")[0].rpartition(".")[2] for name, x in model.named_parameters() if x.requires_grad
        }

    assert targets(target_modules="all-linear") == {f"{x}_proj" for x in ("q", "k", "v", "o", "gate", "up", "down")}
    assert targets() == {"q_proj", "v_proj"}


@pytest.mark.parametrize(("kl", "dtype"), [(0, torch.float32), (1, torch.float32), (1, torch.bfloat16)])
def test_lora_under_sft_is_saved_and_merged(folder, tmp_path, kl, dtype):
    data, ids = Dataset.from_dict({"text": ["one, two, three; " * 4, "four and five. " * 3]}), random_ids(1, 60)
    trainer = SFTTrainer(
        load(folder, indexer_kl_weight=kl, dtype=dtype),
        SFTConfig(tmp_path, trust_remote_code=True, learning_rate=0.01, max_steps=2, **QUIET),
        train_dataset=data,
        eval_dataset=data,
        peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    trainer.save_model(tmp_path / "adapter")
    trained = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval()
    expected, reloaded = trained(ids).logits, PeftModel.from_pretrained(load(folder, dtype=dtype), tmp_path / "adapter")
    assert_close(reloaded(ids).logits, expected)
    with trained.disable_adapter():
        assert_close(trained(ids).logits, load(folder, dtype=dtype)(ids).logits)

    trained.merge_and_unload().save_pretrained(out := tmp_path / "merged")
    assert {x.name for x in out.glob("*.py")} == {x.name for x in folder.glob("*.py")}
    old, new = (json.loads((x / "config.json").read_text()) for x in (folder, out))
    set_by_trainers = {"dtype", "torch_dtype", "use_cache", "eos_token_id", "pad_token_id"}
    assert {key for key in old if old[key] != new.get(key)} <= set_by_trainers
    assert load(out).dtype == dtype
    merged, original = sksa_train.load_model(out, dtype), sksa_train.load_model(folder, dtype)
    if dtype == torch.float32:  # In bf16 merging rounds the weights, which changes routes.
        assert_close(merged(ids).logits, expected, **CLOSE)
    matrices = [(name, x) for name, x in merged.named_parameters() if "indexer" in name and x.dim() == 2]
    assert {x.equal(original.get_parameter(name)) for name, x in matrices} == {not kl}


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_starts_at_its_reference_and_learns_the_preference(folder, tmp_path, lora):
    data = Dataset.from_list([{"prompt": "one, two, three; " * 3, "chosen": "four, five", "rejected": "zebra"}])
    options = {"learning_rate": 0.003, "max_steps": 2, "logging_steps": 1, "trust_remote_code": True}
    settings = DPOConfig(tmp_path, model_init_kwargs={"indexer_kl_weight": 1}, **options, **QUIET)
    adapter = LoraConfig(target_modules="all-linear") if lora else None
    trainer = DPOTrainer(str(folder), args=settings, train_dataset=data, eval_dataset=data, peft_config=adapter)
    indexers = {x: x.detach().clone() for name, x in trainer.model.named_parameters() if "indexer" in name}
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(np.log(2), abs=1e-4)
    assert trainer.evaluate()["eval_loss"] < 0.65
    assert {x.equal(old) for x, old in indexers.items() if x.requires_grad and x.dim() == 2} == {False}


def test_the_manuals_example_runs(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = [x for x in blocks(DOCS / "exports.md", "python") if "SFTTrainer" in x]
    exec(example.replace("runs/smoke/export", str(folder)), {})
    ids = random_ids(1, 40)
    assert not sksa_train.load_model("tuned")(ids).logits.allclose(load(folder)(ids).logits, atol=0.01)
    assert (tmp_path / "tuned/tokenizer.json").read_bytes()


def test_a_model_from_its_config_has_every_weight_drawn(folder):
    model = AutoModelForCausalLM.from_config(load(folder).config, trust_remote_code=True)
    for name, x in model.named_parameters():
        if "meta_pool" in name:  # Pooling starts as a mean.
            assert not x.any()
        elif x.dim() > 1:
            assert 0.01 < x.std() < 0.04, name


def test_a_kl_that_cannot_teach_is_refused(folder):
    with pytest.raises(ValueError, match="0 or more"):
        load(folder, indexer_kl_weight=-1)
    model = load(folder).train()
    model.config.indexer_kl_weight = 1
    with pytest.raises(ValueError, match="frozen"):
        model(random_ids(1, 8))
