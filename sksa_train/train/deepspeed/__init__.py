"""Everything that uses DeepSpeed's private state or depends on its quirks."""

BUCKET_ELEMENTS = 10**8  # `plan` reads this, and so need not import DeepSpeed.
