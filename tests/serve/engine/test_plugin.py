import json
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import pytest
import torch
from transformers import AutoConfig, AutoTokenizer
from vllm.engine.arg_utils import EngineArgs

from sksa_train.serve import plugin
from tests.serve.engine.engines import in_transformers

NGRAMS = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
TEMPLATE = "{% for x in messages %}<{{ x.role }}>{{ x.content }}{% endfor %}<assistant>"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"speculative_config": NGRAMS}, "speculative decoding"),
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({"tensor_parallel_size": 4, "decode_context_parallel_size": 2}, "context parallelism"),
        ({"tensor_parallel_size": 4}, "--tensor-parallel-size 4, which must divide its 2 key heads"),
        ({"tensor_parallel_size": 2, "enable_expert_parallel": True}, "expert parallelism"),
        ({"kv_cache_dtype": "fp8"}, "a quantised cache"),
        ({"kv_offloading_size": 1}, "cache offloading"),
        ({"enable_lora": True}, "adapters"),
        ({"enable_prompt_embeds": True}, "embeddings as input"),
        ({"runner": "pooling"}, "pooling"),
    ],
)
def test_what_is_unsupported_is_named_before_anything_starts(every_kind, options, named):
    with pytest.raises(ValueError, match=f"cannot be served with .*{named}"):
        EngineArgs(str(every_kind), **options).create_engine_config()


def test_another_version_of_vllm_is_told_which_ones_work(every_kind, monkeypatch):
    monkeypatch.setattr(plugin, "version", lambda _: "0.360.1")
    plugin.register()  # Other models are served as ever.
    with pytest.raises(RuntimeError, match=r"in vLLM 0\.36\.x, and this is 0\.360\.1"):
        AutoConfig.from_pretrained(every_kind)


def test_it_imports_our_model_only_for_an_export_and_never_the_trainers_libraries():
    script = """
import sys
from vllm.plugins import load_general_plugins
load_general_plugins()
print(*sorted(x for x in sys.modules if x.startswith("sksa_train")))
import sksa_train.serve.model
print(*(x for x in ("deepspeed", "megatron", "wandb") if x in sys.modules), "and nothing else")
"""
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert lines.splitlines()[-2:] == ["sksa_train sksa_train.serve sksa_train.serve.plugin", "and nothing else"]


def wait_for(server, client, log):
    deadline = time.monotonic() + 600
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return client.models.list().data[0].id
        except openai.APIConnectionError:
            time.sleep(0.5)
    raise AssertionError(log.read_text())


def test_the_server_answers_a_chat_and_stops_where_the_export_says(every_kind, tmp_path, monkeypatch):
    folder = shutil.copytree(every_kind, tmp_path / "export")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    for code in folder.glob("*.py"):
        code.write_text("raise SystemExit('the export ran its own code')")
    chat, tokenizer = [{"role": "user", "content": "Tell me about pages. " * 8}], AutoTokenizer.from_pretrained(folder)
    prompt = torch.tensor([tokenizer.apply_chat_template(chat)["input_ids"]])
    answer = in_transformers(every_kind).generate(prompt, max_new_tokens=12)[0, prompt.shape[1] :].tolist()
    stop = max(answer, key=answer.index)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, stop]}))

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--host", "127.0.0.1", "--port", str(port)]
    client, log = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none"), tmp_path / "log"
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as server:
        try:
            name = wait_for(server, client, log)
            options = {"temperature": 0, "max_tokens": 12, "extra_body": {"return_token_ids": True}}
            (choice,) = client.chat.completions.create(model=name, messages=chat, **options).choices
        finally:
            server.send_signal(signal.SIGINT)
    assert (choice.finish_reason, choice.token_ids) == ("stop", answer[: answer.index(stop) + 1])
    assert len(choice.token_ids) > 1
