"""Real-size layers on a chip that is not there: scratch and estimated time, by its compiler.

    scripts/with_compilers python -m benchmarks.compilers [LAYERS ...] [--target h100] [--json FILE]

Nothing runs. The limit is the time of the products with weights at the chip's peak rate. An
estimate that is marked + leaves out kernels, loops or some products; --json says which.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

from benchmarks import by_hand
from benchmarks.layers import LAYERS
from benchmarks.timing import write_json
from torch_bridge import BridgeError
from torch_bridge.planning.account import account_of
from torch_bridge.planning.chips import GIB, Chip, find_machine
from torch_bridge.planning.devices import absent_devices
from torch_bridge.targets import TARGETS

PEAK_TFLOPS = {"v5e": 197, "v6e": 918, "a100": 312, "h100": 989}  # Dense, in bfloat16.


def measure(lower: Callable[[], Any], chip: Chip, limit: float) -> dict[str, Any]:
    """One program's figures."""
    try:
        account = account_of(lower(), chip, TARGETS[chip.platform].xla_options)
    except Exception as error:  # That a program does not compile is a result too.
        return {"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
    seconds, left_out = account.estimate
    return {
        "scratch_gib": account.scratch / GIB,
        "of_limit": seconds and seconds / limit,
        "left_out": dict(left_out),
        "refusal": account.refusal,
    }


def _shown(figures: dict[str, Any]) -> str:
    if "error" in figures:
        return figures["error"]
    time = "refused for lack of memory" if figures["refusal"] else "no estimate"
    if figures["of_limit"]:
        time = f"{figures['of_limit']:6.2f}x the limit{' +' * bool(figures['left_out'])}"
    return f"{figures['scratch_gib']:7.2f} GiB of scratch  {time}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("layers", nargs="*", help=f"of {', '.join(LAYERS)}; by default all")
    parser.add_argument("--target", choices=PEAK_TFLOPS, default="h100")
    parser.add_argument("--json")
    options = parser.parse_args()
    if unknown := set(options.layers) - LAYERS.keys():
        parser.error(f"there are no layers {min(unknown)}")
    machine = find_machine(options.target)
    try:
        (device,) = absent_devices(machine)
    except BridgeError as error:
        parser.error(str(error))
    results: dict[str, Any] = {}
    for name in options.layers or LAYERS:
        layers, results[name] = LAYERS[name], {}
        limit = layers.flops() / PEAK_TFLOPS[options.target] / 1e12
        forms = {
            "torch_bridge": functools.partial(layers.lower, device),
            'kernels="xla"': functools.partial(layers.lower, device, kernels="xla"),
            "by hand": functools.partial(by_hand.lower, layers, device, machine.chip.platform),
        }
        for form, lower in forms.items():
            results[name][form] = measure(lower, machine.chip, limit)
            print(f"{name:18}{form:15}{_shown(results[name][form])}", flush=True)
    write_json(options.json, {options.target: results})
    if any("error" in forms["torch_bridge"] for forms in results.values()):
        raise SystemExit("a program of torch_bridge does not compile")


if __name__ == "__main__":
    main()
