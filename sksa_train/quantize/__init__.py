"""Making a W8A8 model: the text to calibrate on, smoothing, rounding, and a report of what changed."""
