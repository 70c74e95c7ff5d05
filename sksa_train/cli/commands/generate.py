"""`sksa-train generate`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sksa_train.cli.arguments import SourceName
from sksa_train.errors import UserError

if TYPE_CHECKING:
    from sksa_train.data.chat_template import ChatTemplate


def generate(
    source: SourceName,
    prompt: Annotated[str | None, typer.Option(help="The text to continue.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="A UTF-8 file that holds it.")] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Ask it through the chat template, and sample as the model's settings say.")
    ] = False,
    system: Annotated[str | None, typer.Option(help="With --chat, a system message.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0, the default without --chat, always takes the likeliest token.")
    ] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="Sample among tokens of this total mass.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
    tokenizer: Annotated[str | None, typer.Option(help="A hub name or folder, in place of the source's.")] = None,
) -> None:
    """Stream a prompt's continuation. Under torchrun, the ranks share the prompt and the cache."""
    text = _prompt_text(prompt, prompt_file)
    if system is not None and not chat:
        raise UserError("--system is a message of a chat; add --chat")

    import torch
    import torch.distributed as dist
    from transformers import TextStreamer

    from sksa_train.data.chat_template import ChatTemplate
    from sksa_train.data.tokenizer import load_tokenizer
    from sksa_train.evaluate.generation import Sampling, continue_prompt
    from sksa_train.hf.carried.origin import carried_by
    from sksa_train.hf.carried.tokenizer import files_of
    from sksa_train.hf.load import build_model
    from sksa_train.hf.sources import open_source

    device, group, hosts = torch.device("cuda" if torch.cuda.is_available() else "cpu"), None, None
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        from sksa_train.parallel.mesh import host_group, join_job

        device, group, hosts = join_job(), dist.group.WORLD, host_group()
    opened = open_source(source, group=hosts)
    if not (name := tokenizer or opened.tokenizer):
        raise UserError(f"{source} has no tokenizer; name one with --tokenizer")
    codec, config = load_tokenizer(name), opened.config
    template = ChatTemplate(codec) if chat else None
    ids = _prompt_ids(codec, text, config.max_position_embeddings, template, system)
    room = config.max_position_embeddings - len(ids)
    if (top := max(*ids, codec.vocab_size - 1)) >= config.vocab_size:
        raise UserError(f"{name} gives token {top}, but the model has {config.vocab_size}; use its own tokenizer")
    carried = carried_by(opened).with_tokenizer(codec, files_of(codec)) if tokenizer else carried_by(opened)

    model = build_model(opened, torch.float32 if device.type == "cpu" else opened.dtype, device)
    streamer = TextStreamer(codec) if group is None or group.rank() == 0 else None
    given: dict[str, Any] = {
        key: x for key, x in {"temperature": temperature, "top_p": top_p, "seed": seed}.items() if x is not None
    }
    sampling = (Sampling.of_model(carried.generation) if chat else Sampling())._replace(**given)
    stops = {codec.eos_token_id, *carried.stops, *(template.stops if template else ())}
    for token in continue_prompt(model, torch.tensor(ids, device=device), min(room, max_new_tokens), sampling, group):
        if token in stops:
            break
        if streamer:
            streamer.put(torch.tensor([token]))
    else:
        if streamer and room < max_new_tokens:
            typer.echo(f"\n[stopped at the model's length of {config.max_position_embeddings} tokens]", err=True)
    if streamer:
        streamer.end()
    if group is not None:
        dist.destroy_process_group()


def _prompt_ids(
    codec: Any, text: str, longest: int, template: "ChatTemplate | None" = None, system: str | None = None
) -> list[int]:
    from sksa_train.data.tokenizer import Encoder

    def encode(part: str) -> list[int]:
        if template:
            before = [{"role": "system", "content": system}] if system else []
            return template.prompt([*before, {"role": "user", "content": part}]).tolist()
        return Encoder(codec)([part]).tokens[:-1].tolist()  # as training reads a document, without its EOS

    if not text:
        raise UserError("the prompt is empty")
    # The start of a far too long text is enough to refuse it.
    for part in dict.fromkeys((text[: 16 * longest], text)):
        ids = encode(part)
        if len(ids) >= longest:
            raise UserError(
                f"the prompt has {'' if part == text else 'over '}{len(ids)} tokens, and the model takes {longest} "
                "with those that it generates; shorten the prompt"
            )
    return ids


def _prompt_text(prompt: str | None, file: Path | None) -> str:
    if (file is None) == (prompt is None):
        raise UserError("give either --prompt or --prompt-file")
    try:
        return file.expanduser().read_text("utf-8-sig") if file else os.fsencode(prompt or "").decode()
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"cannot read {file or 'the prompt'} as UTF-8 text ({error})") from None
