"""Named arrays in an orbax checkpoint. Orbax makes a checkpoint visible only once it is whole."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from torch_bridge.errors import BridgeError, missing_extra

FORMAT = 1
_PREFIX = "train_state"


def _orbax() -> Any:
    try:
        import orbax.checkpoint
    except ImportError:
        raise missing_extra("a checkpoint", "orbax", "train") from None
    return orbax.checkpoint


def _manager(path: Any, writing: bool) -> Any:
    if not isinstance(path, (str, os.PathLike)):
        raise BridgeError(f"a checkpoint's path has to be a str or a Path, not {path!r}")
    ocp, path = _orbax(), os.fspath(path)
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1 if writing else None,
        step_prefix=_PREFIX,
        create=writing,
        cleanup_tmp_directories=writing,
        enable_async_checkpointing=False,
    )
    return ocp.CheckpointManager(path if "://" in path else os.path.abspath(path), options=options)


def _described(arrays: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {name: [list(array.shape), str(array.dtype)] for name, array in arrays.items()}


def _numbered(names: Any, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Orbax makes paths of keys, so names stay in the description. It refuses empty arrays."""
    return {str(n): arrays[name] for n, name in enumerate(names) if arrays[name].size}


def save(path: Any, arrays: Mapping[str, jax.Array], progress: Mapping[str, Any]) -> None:
    """Add a checkpoint to a folder, and then remove the one before."""
    args = _orbax().args
    description = {"format": FORMAT, "arrays": list(_described(arrays).items()), **progress}
    items = args.Composite(
        arrays=args.StandardSave(_numbered(arrays, arrays)), description=args.JsonSave(description)
    )
    try:
        with _manager(path, writing=True) as manager:
            # Saves are numbered, not steps: a run that went back may save one step twice.
            manager.save((manager.latest_step() or 0) + 1, args=items, force=True)
    except (OSError, ValueError) as error:
        raise BridgeError(f"cannot write a checkpoint to {path}: {error}") from error


def load(
    path: Any, wanted: Mapping[str, jax.ShapeDtypeStruct]
) -> tuple[dict[str, jax.Array], dict[str, Any]]:
    """The arrays of a folder's latest checkpoint, laid out as `wanted`, and its description."""
    args = _orbax().args
    try:
        with _manager(path, writing=False) as manager:
            latest = manager.latest_step()
            if latest is None:
                raise BridgeError(f"there is no checkpoint in {path}")
            items = args.Composite(description=args.JsonRestore())
            description = manager.restore(latest, args=items).description
            names = _check(description, wanted, path)
            items = args.Composite(arrays=args.StandardRestore(_numbered(names, wanted)))
            stored = manager.restore(latest, args=items).arrays
    except BridgeError:
        raise
    except Exception as error:  # Orbax and its storage layer raise many kinds.
        raise BridgeError(f"cannot read the checkpoint in {path}: {error}") from error
    arrays = {}
    for number, name in enumerate(names):
        like = wanted[name]
        if like.size:  # On the CPU, replicas may share memory, which donation would write twice.
            arrays[name] = jnp.copy(stored.pop(str(number)))
        else:
            arrays[name] = jnp.zeros(like.shape, like.dtype, device=like.sharding)
    return arrays, description


def _check(description: Any, wanted: Mapping[str, Any], path: Any) -> list[str]:
    if description.get("format") != FORMAT:
        raise BridgeError(
            f"the checkpoint in {path} has format {description.get('format')}, and this release "
            f"reads format {FORMAT}. Use the release of torch_bridge that wrote it, or a newer one"
        )
    stored, expected = dict(description["arrays"]), _described(wanted)
    for name in (*expected, *stored):
        if stored.get(name) != expected.get(name):
            raise BridgeError(
                f"the checkpoint in {path} does not fit: {name} is {stored.get(name, 'absent')} "
                f"there and {expected.get(name, 'absent')} here. Restore into the same model, with "
                "the same frozen parameters and the same optimizer"
            )
    return list(stored)
