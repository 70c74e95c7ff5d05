from benchmarks.serving import compare, random_pair
from tests.hf.models import config_with
from tests.serve.engine.engines import prompts_of


def test_the_benchmark_for_a_gpu_runs_at_a_tiny_size(tmp_path, capsys):
    models = random_pair(tmp_path, config_with(layers="dense", num_hidden_layers=4), 300, 32)
    compare(models, prompts_of(257, 257), 8, load_format="dummy", kv_cache_memory_bytes=2**24)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(rows) == 3 and all(float(row[1]) > 0 and float(row[2]) > 0 for row in rows)
