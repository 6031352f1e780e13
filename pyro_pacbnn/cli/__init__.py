"""The `pacbnn` command. Torch is imported only once a command runs, so help comes at once."""

from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command, and exit: 0 if it worked, 1 if not, 2 for bad usage, 3 for an alarm.

    Ctrl-C gives 130.
    """
    from pyro_pacbnn.cli.app import app

    app(args=arguments, prog_name="pacbnn")
