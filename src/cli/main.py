"""The `despina` command's entry point."""

import argparse
import sys
from importlib import metadata

from despina.cli import ask, bench, dynamo, install_backend, plan, serve
from despina.errors import DespinaError

_COMMANDS = {
    "serve": serve,
    "dynamo": dynamo,
    "ask": ask,
    "bench": bench,
    "plan": plan,
    "install-backend": install_backend,
}
# These take the flags that they do not declare, which must therefore not pass for abbreviations.
_TAKE_OTHER_FLAGS = ("serve", "dynamo")


def main() -> None:
    """Run the subcommand that the command line names. An error of ours ends it with one line."""
    parser = argparse.ArgumentParser(prog="despina", description="Serve models on Triton, and query them.")
    parser.add_argument("--version", action="version", version=f"despina {metadata.version('despina')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        text = module.__doc__
        may_abbreviate = name not in _TAKE_OTHER_FLAGS
        command = commands.add_parser(name, help=text, description=text, allow_abbrev=may_abbreviate)
        module.add_arguments(command)
    arguments, other_flags = parser.parse_known_args()
    try:
        if arguments.command in _TAKE_OTHER_FLAGS:
            _COMMANDS[arguments.command].run(arguments, other_flags)
        elif other_flags:
            parser.error(f"unrecognized arguments: {' '.join(other_flags)}")
        else:
            _COMMANDS[arguments.command].run(arguments)
    except DespinaError as error:
        sys.exit(f"despina: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
