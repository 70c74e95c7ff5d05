"""A warm-up update of a small Qwen3.5, as `convert` derives it, against transformers' forward without the head.

python -m benchmarks.hybrid --tokens 8192
"""

import argparse
import tempfile
from contextlib import closing

import torch
import transformers

from benchmarks.timing import best_times
from benchmarks.warm_up import batch_of
from sksa_train.convert.derive import STEPS, derive_recipe
from sksa_train.hf.sources import open_source
from sksa_train.parallel.mesh import Mesh, join_job
from sksa_train.recipe.loading import validated
from sksa_train.recipe.schema import Recipe
from sksa_train.train.engine import Engine
from sksa_train.train.planning.job import plan_job
from sksa_train.train.startup.start import load_stage

# Eight layers of Qwen3.5-0.8B's widths, with fewer tokens and random weights.
_MODEL = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 8, "vocab_size": 4096}
_MODEL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192)
    n = parser.parse_args().tokens
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3_5TextConfig(**_MODEL)).eval()
    ids = torch.randint(_MODEL["vocab_size"], (1, n))
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        tree = derive_recipe(open_source(folder).config, "dsa", n, None, STEPS)
        tree |= {"init": folder, "output_dir": f"{folder}/run", "data": {"train": "unused"}, "dtype": "float32"}
        job = plan_job(validated(Recipe, tree))
        stage, mesh = job.stages[-1], Mesh.create(join_job(), tp=1, cp=1)
        assert stage.seq_len == n and stage.trained == {"indexer"}
        with closing(Engine(job.recipe, stage, mesh)) as engine:
            load_stage(engine, job.init, 0)
            theirs, batch, ids = theirs.to(mesh.device), batch_of(engine, ids[0].numpy()), ids.to(mesh.device)
            work = {
                "forward": torch.no_grad()(lambda: theirs.model(ids, use_cache=False)),
                "update": lambda: engine.update(job.last_step, batch, measure=False),
            }
            forward, update = best_times(work, 2).values()
    print(f"an update {update:.1f} s, transformers' forward {forward:.1f} s, ratio {update / forward:.2f}")


if __name__ == "__main__":
    main()
