"""Trains a list of jobs, one after another, in one launch: starting ranks costs more than a job."""

import json
import sys
import warnings
from pathlib import Path

warnings.simplefilter("ignore")

from tests.train.jobs import train_here  # noqa: E402

for arguments in json.loads(Path(sys.argv[1]).read_text()):
    print("JOB", *arguments, flush=True)
    train_here(*arguments)
