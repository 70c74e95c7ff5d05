"""Chats for a trial of fine-tuning: each gives a passage of a long text, and asks how some of its sentences go on.

python -m benchmarks.questions novels/*.txt --count 200 > chats.jsonl
"""

import argparse
import json
import random
import re
from pathlib import Path

_QUESTIONS, _START_WORDS = 4, 6


def chat_on(sentences: list[str], draw: random.Random, n_characters: int) -> list[dict[str, str]]:
    passage, at = [], draw.randrange(len(sentences) - 200)
    while sum(map(len, passage)) < n_characters and at + len(passage) < len(sentences):
        passage.append(sentences[at + len(passage)])
    fitting = [x.split() for x in passage if 2 * _START_WORDS < len(x.split()) < 7 * _START_WORDS]
    messages, context = [], " ".join(passage) + "\n\n"
    for words in draw.sample(fitting, min(_QUESTIONS, len(fitting))):
        question = f'{context}How does the sentence go on that starts "{" ".join(words[:_START_WORDS])}"?'
        messages += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": " ".join(words[_START_WORDS:])},
        ]
        context = ""
    return messages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--characters", type=int, default=6000, help="of a passage")
    options, draw = parser.parse_args(), random.Random(0)
    texts = [re.split(r"(?<=[a-z]{3}[.!?]) ", " ".join(file.read_text("utf-8").split())) for file in options.files]
    for _ in range(options.count):
        print(json.dumps({"messages": chat_on(draw.choice(texts), draw, options.characters)}))


if __name__ == "__main__":
    main()
