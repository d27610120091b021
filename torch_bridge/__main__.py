"""The command line: `python -m torch_bridge demo`, `check MODEL`, `plan MODEL` and `passes`."""

import argparse
import os
import sys
import traceback
from collections.abc import Callable, Sequence

from torch_bridge.errors import BridgeError
from torch_bridge.planning.chips import CHIPS

DEMO_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_MODEL = "a name on the Hugging Face hub, a folder, or package.module:factory"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m torch_bridge",
        description="Run an unmodified PyTorch model on JAX.",
        epilog="Exit status: 0 if JAX agrees with eager PyTorch or the model fits, 1 if not, "
        "2 after an error.",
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
    plan = commands.add_parser(
        "plan", help="will it fit? Memory and estimated time, with no device and no weights"
    )
    plan.add_argument("name", metavar="MODEL", help=_MODEL)
    plan.add_argument(
        "--target", required=True, help=f"one of {', '.join(CHIPS)}; or several, as in v5e-8"
    )
    plan.add_argument("--tokens", type=int, help="the length of each text (up to 1024)")
    plan.add_argument("--batch", type=int, help="examples on all chips together (one for each)")
    plan.add_argument("--train", action="store_true", help="a train step with AdamW, not a call")
    plan.add_argument("--remat", action="store_true", help="recompute each layer's activations")
    plan.add_argument("--offload", action="store_true", help="train with offload=True")
    plan.add_argument("--dtype", help="of the weights, such as bfloat16 (the model's own)")
    plan.add_argument(
        "--sharding", choices=("fsdp", "data", "auto"), help="on several chips (fsdp)"
    )
    plan.add_argument(
        "--model-axis", type=int, metavar="N", help="chips that share each layer, with auto (1)"
    )
    commands.add_parser("passes", help="list the graph passes, and where each runs by default")
    for command in (demo, check):
        command.add_argument("--device", help='a JAX device, such as "cpu" or "cuda:1"')
    for command in (demo, check, plan):
        command.add_argument(
            "--input", dest="inputs", action="append", default=[], metavar="[NAME=]SHAPE[:DTYPE]",
            help="a random input, such as 1x3x224x224 or input_ids=4x128:int64; repeat for more",
        )  # fmt: skip
    return parser


def _command(name: str) -> Callable[..., bool]:
    """Imported only now, so that --help is quick, and `plan` loads no JAX in this process."""
    if name == "plan":
        from torch_bridge.planning.entry import command

        return command
    from torch_bridge.diagnosis import commands

    return getattr(commands, name)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    arguments = vars(_parser().parse_args(argv))
    try:
        return 0 if _command(arguments.pop("command"))(**arguments) else 1
    except BridgeError as error:
        print(f"error: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    return 2


if __name__ == "__main__":
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.exit(main())
