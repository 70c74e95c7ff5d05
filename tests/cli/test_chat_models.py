"""A chat model through `prepare`, `convert`, the recipe `sft`, `eval` and `generate`."""

import json
import random
import re

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

import sksa_train
from sksa_train.cli.app import app
from sksa_train.convert.conversion import convert
from sksa_train.convert.request import Request
from sksa_train.data.corpus import Corpus
from sksa_train.errors import UserError
from sksa_train.evaluate.generation import Sampling, _draw
from sksa_train.evaluate.retrieval import Asker, quizzes
from tests.data.corpora import chat_tokenizer
from tests.families.cases import CASES, save_random
from tests.train.jobs import assert_tensors_close, curve, stored_tensors, train_here, train_on_ranks

pytestmark = pytest.mark.xdist_group("chat")
SFT = ["seq_len=128", "batch_size=2", "wandb.mode=disabled"]
SFT += [f"stages.sft.{setting}" for setting in ("steps=4", "warmup=0", "decay=0", "lr=0.003")]


def cli(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def chat(draw, n_words):
    question = " ".join(draw.choices(["When", "does", "it", "leave?"], k=n_words))
    return [{"role": "user", "content": question}, {"role": "assistant", "content": "At nine."}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a dense `model`, its conversion on long chats, and a corpus of 40 short chats and one long."""
    folder, tokenizer, draw = tmp_path_factory.mktemp("chat"), chat_tokenizer("turns"), random.Random(0)
    save_random(folder / "model", CASES["Llama-3.1-8B"].file | {"vocab_size": len(tokenizer)})
    tokenizer.save_pretrained(folder / "model")
    for name, sizes in {"long": [200] * 8, "short": [200, *draw.choices(range(5, 30), k=40)]}.items():
        (folder / f"{name}.json").write_text(json.dumps([{"messages": chat(draw, n)} for n in sizes]))
    options = {"seq_len": 64, "budget": 8, "steps": 2, "overrides": ["wandb.mode=disabled"]}
    assert convert(Request(str(folder / "model"), [str(folder / "long.json")], folder / "converted", **options))
    cli("prepare", folder / "short.json", "--tokenizer", folder / "model", "--output", folder / "chats")
    return folder


def sft(folder, name, *overrides):
    paths = {"init": "converted/export", "data.train": "chats", "output_dir": name}
    return ["sft", *SFT, "log.every=1", *(f"{key}={folder / path}" for key, path in paths.items()), *overrides]


def test_the_loss_is_transformers_on_the_answers_alone(folder):
    all_in_one = f"seq_len={Corpus(str(folder / 'chats')).n_tokens}"
    train_here(*sft(folder, "one_step", all_in_one, "batch_size=1", "stop_after=1"))
    model, tokenizer = sksa_train.load_model(folder / "converted/export"), chat_tokenizer("marked")
    losses = []
    for record in json.loads((folder / "short.json").read_text()):
        encoded = tokenizer.apply_chat_template(record["messages"], return_assistant_tokens_mask=True)
        ids, is_answer = torch.tensor(encoded["input_ids"]), torch.tensor(encoded["assistant_masks"][1:]).bool()
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses += each[is_answer].tolist()
    assert curve(folder / "one_step")[0]["lm_loss"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_it_learns_says_what_it_cut_and_is_the_same_resumed_on_other_ranks(folder, capsys):
    train_here(*sft(folder, "whole"))
    for output in (capsys.readouterr().out, cli("plan", *sft(folder, "planned"))):
        assert re.search(r"\b\d+\.\d% of the tokens of \S+chats are targets", output)
        assert re.search("1 of its 41 examples are longer and lose their ends, which leaves 1 without a target", output)
    lines = curve(folder / "whole")
    assert lines[-1]["lm_loss"] < lines[0]["lm_loss"] - 0.5 and all(x["kl_loss"] > 0 for x in lines)
    train_on_ranks(2, [sft(folder, "ranks", "stop_after=2"), sft(folder, "ranks", "parallel.cp=2")], folder)
    assert_tensors_close(stored_tensors(folder / "ranks", 4), stored_tensors(folder / "whole", 4))


def test_a_length_that_cuts_off_every_answer_is_refused(folder):
    with pytest.raises(UserError, match=r"every answer of \S+ lies past seq_len 16"):
        train_here(*sft(folder, "too_short", "seq_len=16"))


def test_generate_asks_through_the_template_and_stops_at_the_end_of_the_turn(folder, tmp_path):
    dense, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder / "model"), chat_tokenizer("turns")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    dense.generation_config.update(repetition_penalty=1.5, eos_token_id=None)
    # The end of a turn, which no setting lists as a stop token, becomes likelier than the twentieth token was.
    twentieth, end = dense.generate(**prompt, max_new_tokens=20)[0, -1], tokenizer.convert_tokens_to_ids("<end>")
    dense.lm_head.weight.data[end] = 1.501 * dense.lm_head.weight[twentieth]
    *answer, last = dense.generate(**prompt, max_new_tokens=20, eos_token_id=end)[0, prompt["input_ids"].shape[1] :]
    assert answer and last == end
    dense.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    output = cli("generate", tmp_path, "--chat", "--system", "Be brief.", "--prompt", "When?")
    assert output == tokenizer.decode(torch.stack(answer)) + "\n"


def test_generate_names_a_missing_template(folder):
    with pytest.raises(UserError, match="the tokenizer bytes has no chat template"):
        cli("generate", folder / "model", "--chat", "--prompt", "When?", "--tokenizer", "bytes")


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.3},
        {"do_sample": True, "min_p": 0.1, "top_k": 0},
    ],
)
def test_a_models_own_settings_give_transformers_probabilities(folder, settings, monkeypatch):
    dense, ids = transformers.AutoModelForCausalLM.from_pretrained(folder / "model"), torch.arange(3, 90)[None]
    options = {"max_new_tokens": 1, "output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    theirs, masses = dense.generate(ids, **settings, **options), []
    monkeypatch.setattr(torch, "multinomial", lambda mass, *_, **__: masses.append(mass) or torch.arange(len(mass)))
    tokens = _draw(theirs.logits[0][0], ids[0], Sampling.of_model(settings), None)
    ours = torch.zeros(dense.config.vocab_size).index_put_((tokens,), (masses[0] / masses[0].sum()).float())
    torch.testing.assert_close(ours, theirs.scores[0][0].softmax(0))


def test_retrieval_is_a_chat_in_the_template():
    tokenizer = chat_tokenizer("turns")
    hay = np.r_[tokenizer.bos_token_id, np.full(2999, tokenizer.convert_tokens_to_ids("#"))]
    (quiz,) = quizzes(Asker(tokenizer), hay, [0.2, 0.8], "single_key", [0])
    text = tokenizer.decode(quiz.tokens)
    messages = [{"role": x, "content": y} for x, y in re.findall(r"<turn>(\w+)\n(.*?)(?:<end>\n|$)", text, re.DOTALL)]
    assert len(quiz.tokens) == 3000 and [x["role"] for x in messages] == ["user", "assistant"] * 2
    assert tokenizer.apply_chat_template(messages, tokenize=False, continue_final_message=True) == text
    for question, answer in zip(messages[::2], messages[1::2], strict=True):
        topic, number = re.fullmatch(r"The (.*) is( \d+)\.?", answer["content"]).groups()
        assert (
            question["content"].endswith(f"What is the {topic}?") and f"{topic} is{number}." in messages[0]["content"]
        )
        assert number in [tokenizer.decode(quiz.tokens[start:stop]) for start, stop in quiz.answers]
    assert not Asker(tokenizer, chat=False).is_chat
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert not Asker(tokenizer).is_chat
