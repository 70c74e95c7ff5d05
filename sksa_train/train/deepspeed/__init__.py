"""Everything that uses DeepSpeed's private state or depends on its quirks."""
