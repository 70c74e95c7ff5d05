"""The error for a mistake in what the user gave us."""


class UserError(ValueError):
    """Its message names the cause and the fix. The command line prints it without a traceback."""
