"""The commands of test_ranks.py, run by each of two ranks: `ranks_worker FOLDER`."""

import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

from sksa_train.cli import mistakes
from sksa_train.cli.app import app, main
from sksa_train.errors import UserError

os.chdir(sys.argv[1])
rank, script = os.environ["RANK"], json.loads(Path("script.json").read_text())
for stream, name in ((1, "out"), (2, "err")):
    os.dup2(os.open(f"{name}{rank}", os.O_WRONLY | os.O_CREAT), stream)

for sys.argv[1:] in script["commands"]:
    main()

messages = []
for arguments in script["mistakes"]:
    try:
        app([word.replace("{rank}", rank) for word in arguments], standalone_mode=False)
    except UserError as error:
        messages.append(str(error))
Path(f"messages{rank}").write_text(json.dumps(messages))

if rank == "1":
    mistakes._TURN_SECONDS = 0  # it need not wait for rank 0, which has no complaint
# As if the corpus had gone bad after the reading that precedes training.
with patch("sksa_train.train.startup.corpus_checks.content_hash", return_value=""):
    sys.argv[1:] = script["last"]
    main()
