"""Follows the manual in one process, so that the libraries load once: `reader.py STEPS.json`.

A step is the program's arguments, or Python source.
"""

import json
import sys
from importlib import import_module
from pathlib import Path

import sksa_train
from sksa_train.cli.app import main

print(f"package: {Path(sksa_train.__file__).parent}")
for step in json.loads(Path(sys.argv[1]).read_text()):
    if isinstance(step, str):
        import_module("transformers.utils.logging").disable_progress_bar()  # in the reader's own code, they may show
        exec(step, {})
    else:
        print("$ sksa-train", *step, flush=True)
        sys.argv[1:] = step
        main()
