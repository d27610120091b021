"""The process that compiles. It reads a request from its input, and answers in JSON."""

import dataclasses
import json
import math
import os
import pickle
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch

from torch_bridge.diagnosis.subject import Subject
from torch_bridge.errors import BridgeError, BridgeWarning, missing_extra
from torch_bridge.ir.dtypes import exact_dtype
from torch_bridge.module import JittableModule
from torch_bridge.planning import workload
from torch_bridge.planning.account import account_of
from torch_bridge.planning.devices import absent_devices
from torch_bridge.planning.layout import layout_of
from torch_bridge.planning.report import Plan
from torch_bridge.planning.request import Request
from torch_bridge.signature.subclasses import has_parts, taken_apart
from torch_bridge.state.automatic import AutoPlacement


def measure(request: Request, devices: Sequence[Any]) -> Plan:
    """Build, lower and compile for these devices."""
    notes: list[str] = []
    subject, chip = workload.subject_of(request, notes), request.machine.chip
    options = dict(request.options)
    sharding = options.pop("sharding", None) or "fsdp"
    axes = request.mesh or {"data": len(devices)}
    if len(devices) == 1:
        options["device"] = devices[0]
    else:
        mesh = jax.sharding.Mesh(np.reshape(devices, list(axes.values())), tuple(axes))
        options |= {"mesh": mesh, "sharding": sharding}
    fast = JittableModule(subject.model, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BridgeWarning)
        lowered, adamw = _lower(fast, subject, request)
    weights, trained = _shards(fast)  # Only now is an automatic layout settled.
    optimizer = _bytes(jax.eval_shape(adamw.init, trained)) if request.train else 0
    notes += [str(warning.message) for warning in caught if warning.category is BridgeWarning]
    account = account_of(
        lowered, chip, fast._core.compiler.target().xla_options, weights + optimizer
    )
    if options.get("precision") and not account.refusal:  # Narrow forms take the weights' place.
        weights = min(weights, account.arguments - optimizer)
    program = "a train step with AdamW" + " and remat" * bool(request.remat)
    program += " and offload" * request.offload
    shape = " as " + " x ".join(f"{axis}={size}" for axis, size in axes.items())
    shape *= list(axes) != ["data"]
    chips = (
        f"{len(devices)} chips{shape}, sharding={sharding!r}" if len(devices) > 1 else "one chip"
    )
    dtypes = dict.fromkeys(
        type(p).__name__ if has_parts(p) else str(p.dtype).removeprefix("torch.")
        for p in subject.model.parameters()
    )
    description = (
        f"{subject}\nprogram: {program if request.train else 'a call without gradients'}"
        f"{''.join(f', {name}' for name in dtypes)}\ntarget: {request.machine.name} ({chips})"
    )
    io = max(account.arguments - weights - optimizer, 0) + account.results
    seconds, left_out = account.estimate
    placement = fast._core.placement
    layout = layout_of(subject.model, placement) if isinstance(placement, AutoPlacement) else {}
    found = Plan(
        description, chip.memory, weights, optimizer, io, account.scratch, seconds, dict(left_out),
        account.refusal, notes, account.host_scratch, layout,
    )  # fmt: skip
    if found.fits and found.left < chip.memory * (1 - chip.share):
        notes.append(
            f"JAX takes only {chip.share:.0%} of this chip's memory, which is too little, unless "
            "XLA_PYTHON_CLIENT_MEM_FRACTION is set higher"
        )
    if not found.fits and request.train and not request.remat:
        notes.append("remat would recompute the layers' activations, and so save scratch")
    return found


def _shards(fast: JittableModule) -> tuple[int, dict[str, jax.ShapeDtypeStruct]]:
    """The bytes of one chip's part of the state, and its parts of the trained parameters."""
    model, placement = fast._model, fast._core.placement
    parts, trained = [], {}
    for name, tensor in taken_apart([*model.named_parameters(), *model.named_buffers()]):
        whole = tuple(tensor.shape)
        shape = placement.state_sharding(name, whole).shard_shape(whole)
        parts.append(jax.ShapeDtypeStruct(shape, exact_dtype(tensor.dtype)))
        if tensor.requires_grad:
            trained[name] = parts[-1]
    return _bytes(parts), trained


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _lower(
    fast: JittableModule, subject: Subject, request: Request
) -> tuple[jax.stages.Lowered, Any]:
    """The program, and its optimizer if it has one."""
    if not request.train:
        with torch.no_grad():
            return fast.lower(*subject.args, **subject.kwargs), None
    try:
        import optax
    except ImportError:
        raise missing_extra("planning a train step", "optax", "train") from None
    adamw = optax.adamw(1e-4)
    more: dict[str, Any] = {"offload": True} if request.offload else {}
    step = fast.train_step(workload.loss, adamw, remat=request.remat, **more)
    return step.lower(*subject.args, **subject.kwargs), adamw


def main() -> None:
    """Serve one request. What the model or the compiler prints goes with the errors."""
    with os.fdopen(os.dup(1), "w") as reply:
        os.dup2(2, 1)
        try:
            request = pickle.load(sys.stdin.buffer)  # The parent has just made it.
            answer = dataclasses.asdict(measure(request, absent_devices(request.machine)))
        except BridgeError as error:
            answer = {"error": str(error)}
        except Exception as error:
            answer = {"error": f"cannot plan: {type(error).__name__}: {str(error)[:2000]}"}
        json.dump(answer, reply)


if __name__ == "__main__":
    main()
