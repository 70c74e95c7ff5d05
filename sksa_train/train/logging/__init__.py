"""What a run reports: the progress line, `metrics.jsonl`, wandb and profiler traces."""
