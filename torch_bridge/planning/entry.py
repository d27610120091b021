"""`plan` in the caller's process: it checks, fetches the configuration, and asks a child."""

import json
import math
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_bridge.diagnosis.pretrained import fetch_settings
from torch_bridge.diagnosis.subject import described_inputs, is_factory
from torch_bridge.errors import BridgeError
from torch_bridge.options import require_switch, with_checked_names
from torch_bridge.planning.chips import Machine, find_machine
from torch_bridge.planning.compilers import COMPILERS, environment, without_network
from torch_bridge.planning.report import Plan
from torch_bridge.planning.request import Request

_DTYPES = ("bfloat16", "float16", "float32")
_KEPT_OPTIONS = ("dedup_parameters", "sharding", "checks", "kernels", "precision", "skip_passes")


@with_checked_names("plan")
def plan(
    model: torch.nn.Module | str | os.PathLike[str],
    target: str,
    *,
    tokens: int | None = None,
    batch: int | None = None,
    inputs: Any = None,
    train: bool = False,
    remat: Any = False,
    dtype: torch.dtype | str | None = None,
    sharding: Any = None,
    model_axis: int | None = None,
    offload: bool = False,
) -> Plan:
    """Will it fit? One chip's memory and the estimated time, with no device and no weights.

    The target's own compiler gives the figures, in a child process. Print the result for a table.

    Args:
        model: A module, plain or wrapped, on any device; a folder with a config.json; a name on
            the Hugging Face hub; or "package.module:factory". It is not changed.
        target: A chip such as "v5e" or "h100", or several, as in "v5e-8".
        tokens: The length of each text. By default 1024, or less if the model has few positions.
        batch: The examples on all chips together. By default one for each chip.
        inputs: In the place of those two: a tensor, a tuple of arguments or a dict of keywords.
        train: Plan a train step with AdamW, and not a call under `torch.no_grad()`.
        remat: With `train`, as for `train_step`.
        dtype: That of the weights. By default the model's own.
        sharding: On several chips, as for `JittableModule`. By default "fsdp", over an axis "data".
        model_axis: The size of a second axis, "model". With it, `sharding` is "auto" by default.
        offload: With `train`, as for `train_step`.
    """
    machine = find_machine(target)
    for name, number in {"tokens": tokens, "batch": batch, "model_axis": model_axis}.items():
        if number is not None and (type(number) is not int or number < 1):
            raise BridgeError(f"{name}={number!r} is not a positive integer")
    require_switch("train", train)
    require_switch("offload", offload)
    if offload and not train:
        raise BridgeError("offload is an option of a train step, so it needs train too")
    choices = remat if isinstance(remat, (list, tuple, set)) else [remat or False]
    if not all(isinstance(choice, (bool, str, type)) for choice in choices):
        raise BridgeError(f"remat={remat!r} is not True, or the blocks' classes or name patterns")
    if remat and not train:
        raise BridgeError("remat saves the activations of a train step, so it needs train too")
    if not isinstance(sharding, Mapping) and sharding not in (None, "fsdp", "data", "auto"):
        raise BridgeError(
            f"sharding={sharding!r} is not 'data', 'fsdp', 'auto', or a mapping of patterns"
        )
    dtype_name = str(dtype).removeprefix("torch.")
    if dtype is not None and dtype_name not in _DTYPES:
        raise BridgeError(f"dtype={dtype!r} is not one of {_DTYPES}")
    given = _arguments(inputs)
    name, source, options = _source(model)
    if sharding is not None:
        options["sharding"] = sharding
    mesh = options.pop("mesh", None)
    if model_axis is not None:
        options["sharding"] = options.get("sharding") or "auto"
        mesh = _with_model_axis(machine, model_axis, options["sharding"])
    elif mesh is not None and math.prod(mesh.values()) != machine.chips:
        mesh = None
    request = Request(
        name, source, machine, given, tokens, batch, bool(train), remat,
        getattr(torch, dtype_name, None), options, mesh, bool(offload),
    )  # fmt: skip
    return _ask_child(request)


def _with_model_axis(machine: Machine, size: int, sharding: Any) -> dict[str, int]:
    if machine.chips % size:
        raise BridgeError(
            f"model_axis={size} does not divide the number of chips of {machine.name}, which is "
            f"{machine.chips}. Choose a size that does, or a larger target"
        )
    if size > 1 and sharding in ("fsdp", "data"):
        raise BridgeError(
            f"sharding={sharding!r} treats all axes alike, so model_axis would change nothing. "
            "Set sharding to 'auto'"
        )
    return {"data": machine.chips // size, "model": size}


def command(name: str, inputs: Sequence[str], **options: Any) -> bool:
    """Print a plan, and say whether it fits."""
    found = plan(name, inputs=_Described(*described_inputs(inputs)) if inputs else None, **options)
    print(found)
    return found.fits


class _Described(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _arguments(inputs: Any) -> Any:
    match inputs:
        case None:
            return None
        case _Described():
            return tuple(inputs)
        case torch.Tensor():
            return (inputs,), {}
        case Mapping():
            return (), dict(inputs)
        case tuple() | list():
            return tuple(inputs), {}
    raise BridgeError(f"inputs takes a tensor, a tuple or a dict, not {type(inputs).__name__}")


def _source(model: Any) -> tuple[str, Any, dict[str, Any]]:
    """A name, what the child builds the model from, and a wrapper's options."""
    if isinstance(model, (str, os.PathLike)):
        name = os.fsdecode(model)
        return name, None if is_factory(name) else fetch_settings(name), {}
    if not isinstance(model, torch.nn.Module):
        raise BridgeError(
            f"plan takes a torch.nn.Module, a folder or a name, not {type(model).__name__}"
        )
    options = {}
    wrappers = sys.modules.get("torch_bridge.module")  # Importing that would load JAX.
    if wrappers is not None and isinstance(model, wrappers.JittableModule):
        options = {name: getattr(model._core.options, name) for name in _KEPT_OPTIONS}
        if (mesh := model._core.options.mesh) is not None:
            options["mesh"] = dict(mesh.shape)
        model = model._model
    return getattr(model, "name_or_path", None) or "a module", model, options


def _ask_child(request: Request) -> Plan:
    compiler = COMPILERS[request.machine.chip.platform]
    compiler.require()
    words = [*without_network(), sys.executable, "-P", "-m", "torch_bridge.planning.child"]
    variables = environment([compiler], map(os.path.abspath, sys.path))
    done = subprocess.run(words, input=request.packed(), capture_output=True, env=variables)
    try:
        answer = json.loads(done.stdout)
    except ValueError:
        last_words = "\n".join(done.stderr.decode(errors="replace").splitlines()[-20:])
        raise BridgeError(
            f"the process that compiles ended with the status {done.returncode}. If that is -9, "
            f"this host's memory may have run out. Its last words:\n{last_words}"
        ) from None
    if "error" in answer:
        raise BridgeError(answer["error"])
    return Plan(**answer)
