"""The `despina` command's entry point."""

import argparse
import sys

from despina.cli import ask, serve
from despina.errors import DespinaError


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="despina", description="Serve models on Triton, and ask them questions."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    serve.add_arguments(
        commands.add_parser("serve", help=serve.__doc__, description=serve.__doc__, allow_abbrev=False)
    )
    ask.add_arguments(commands.add_parser("ask", help=ask.__doc__, description=ask.__doc__))
    arguments, other_flags = parser.parse_known_args()
    try:
        if arguments.command == "serve":
            serve.run(arguments, other_flags)
        elif other_flags:
            parser.error(f"unrecognized arguments: {' '.join(other_flags)}")
        else:
            ask.run(arguments)
    except DespinaError as error:
        sys.exit(f"despina: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
