"""On each rank: score the answers in a file, then run the command line and `generate`, noting what they hash."""

import json
import sys
from pathlib import Path

import numpy as np
import torch.distributed as dist

import sksa_train
from sksa_train.checkpoint import store
from sksa_train.cli.app import app
from sksa_train.evaluate.retrieval import Quiz
from sksa_train.evaluate.scoring import Scorer
from sksa_train.parallel.mesh import join_job

questions, device = Path(sys.argv.pop(1)), join_job()
scorer = Scorer(sksa_train.load_model(sys.argv[2]), True, device, dist.group.WORLD)
for tokens, answers, right in json.loads(questions.read_text()):
    assert scorer.answers(Quiz(np.array(tokens), np.array(answers))) == right


def noted_checksum(path, checksum=store.file_checksum):
    with questions.with_name("hashed").open("a") as notes:
        print(dist.get_rank(), f"{path.parent.name}/{path.name}", file=notes)
    return checksum(path)


store.file_checksum = noted_checksum
app(sys.argv[1:], standalone_mode=False)
app(["generate", sys.argv[2], "--prompt", "a", "--max-new-tokens", "1"])
