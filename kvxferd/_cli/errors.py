"""How a command fails."""


class CommandError(Exception):
    """Ends the command with this text and a non-zero exit, and no traceback."""
