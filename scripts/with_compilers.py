"""The body of `with_compilers`. It has the safeguards of `plan`, and insists on both."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from torch_bridge.planning.compilers import COMPILERS, Compiler, environment, without_network

UNAVAILABLE = 77


def say(text: str) -> None:
    print(f"with_compilers: {text}", file=sys.stderr, flush=True)


def give_up(reason: str, status: int = UNAVAILABLE) -> NoReturn:
    say(f"{reason}, so nothing was run")
    sys.exit(status)


def install(compiler: Compiler) -> bool:
    """Whether it is there afterwards. Its folder appears whole or not at all."""
    if compiler.is_installed():
        return True
    say(f"installing the {compiler.platform.upper()} compiler into {compiler.folder}")
    compiler.folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=compiler.folder.parent) as temporary:
        fresh = Path(temporary, "packages")
        done = subprocess.run(compiler.install_command(fresh), capture_output=True, text=True)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "ERROR" in line]
            say(f"the {compiler.platform.upper()} compiler is missing. pip says:")
            print(*errors or [done.stderr], sep="\n", file=sys.stderr)
        elif not compiler.is_installed():  # Another run may have been quicker.
            fresh.replace(compiler.folder)
    return compiler.is_installed()


def main(command: list[str]) -> NoReturn:
    names = os.environ.get("COMPILERS", "").split() or list(COMPILERS)
    if not set(names) <= set(COMPILERS):
        give_up(f"COMPILERS may name only {' and '.join(COMPILERS)}", 2)
    if not (isolation := without_network()):
        give_up("`unshare` cannot make a network namespace here")
    if not [name for name in names if install(COMPILERS[name])]:
        give_up("no compiler could be installed")
    present = [compiler for compiler in COMPILERS.values() if compiler.is_installed()]
    os.execvpe(isolation[0], [*isolation, *command], environment(present))


if __name__ == "__main__":
    main(sys.argv[1:])
