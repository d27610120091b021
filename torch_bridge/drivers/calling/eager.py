"""Runs a call in eager PyTorch, when no program can stand for it."""

from collections.abc import Callable
from typing import Any

import torch

from torch_bridge.capture.trace import ModelError
from torch_bridge.errors import BridgeError, BridgeIndexError
from torch_bridge.signature.arguments import Arguments
from torch_bridge.signature.template import Builder, Flattener
from torch_bridge.state.convert import copy_to_torch
from torch_bridge.state.store import Store


def call_eagerly(
    function: Callable[..., Any], store: Store, arguments: Arguments | None, args: Any, kwargs: Any
) -> Any:
    """The call on the original module, in the kind of arrays that the caller uses."""
    store.write_back()
    if arguments is None or all(isinstance(t, torch.Tensor) for t in arguments.tensors):
        return function(*args, **kwargs)
    tensors = [t if isinstance(t, torch.Tensor) else copy_to_torch(t) for t in arguments.tensors]
    args, kwargs, _ = arguments.rebuild(tensors)
    if not arguments.from_jax:
        return function(*args, **kwargs)
    flat = Flattener(arrays=torch.Tensor)
    with torch.no_grad():
        template = flat.describe(function(*args, **kwargs))
    placement = store.placement
    arrays = [placement.own(t, placement.argument_sharding(t.shape)) for t in flat.tensors]
    return Builder(arrays, flat.code).build(template)


def located(error: BaseException, failure: ModelError) -> BaseException:
    """An operator's error as ours, with the user's line. The model's own errors are kept."""
    kinds: dict[type, type[BridgeError]] = {RuntimeError: BridgeError, IndexError: BridgeIndexError}
    if failure.where is None:
        return error
    if type(error) not in kinds:
        error.add_note(f"at {failure.where}")
        return error
    ours = kinds[type(error)](f"{error}, at {failure.where}")
    ours.__cause__ = error
    return ours
