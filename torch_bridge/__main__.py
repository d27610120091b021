"""The command line: `python -m torch_bridge demo`, `check MODEL` and `passes`."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence

from torch_bridge.errors import BridgeError

DEMO_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_MODEL = "a name on the Hugging Face hub, a folder, or package.module:factory"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m torch_bridge",
        description="Run an unmodified PyTorch model on JAX.",
        epilog="Exit status: 0 if JAX agrees with eager PyTorch, 1 if not, 2 after an error.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="run a model; print its error and its speed-up")
    demo.add_argument(
        "name", metavar="MODEL", nargs="?", default=DEMO_MODEL, help=f"{_MODEL} (%(default)s)"
    )
    check = commands.add_parser(
        "check", help="compare with eager; report missing operators, fallbacks, ties and donation"
    )
    check.add_argument("name", metavar="MODEL", help=_MODEL)
    check.add_argument("--strict", action="store_true", help="exit with 1 after any slow path too")
    commands.add_parser("passes", help="list the graph passes, and where each runs by default")
    for command in (demo, check):
        command.add_argument("--device", help='a JAX device, such as "cpu" or "cuda:1"')
        command.add_argument(
            "--input", dest="inputs", action="append", default=[], metavar="[NAME=]SHAPE[:DTYPE]",
            help="a random input, such as 1x3x224x224 or input_ids=4x128:int64; repeat for more",
        )  # fmt: skip
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    arguments = vars(_parser().parse_args(argv))
    from torch_bridge.diagnosis import commands  # Only now, so that --help is quick.

    try:
        return 0 if getattr(commands, arguments.pop("command"))(**arguments) else 1
    except BridgeError as error:
        print(f"error: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    return 2


if __name__ == "__main__":
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.exit(main())
