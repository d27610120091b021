"""The model, the inputs and the loss of a request."""

import contextlib
import inspect
import math
from typing import Any

import torch
from torch import nn

from torch_bridge.compat.torch_private import pytree
from torch_bridge.diagnosis.examples import example_inputs, positions_of
from torch_bridge.diagnosis.pretrained import without_weights
from torch_bridge.diagnosis.subject import Subject, from_factory
from torch_bridge.errors import BridgeError
from torch_bridge.planning.request import Request

_TOKENS = 1024
_TEXTS = ("input_ids", "attention_mask", "decoder_input_ids")


def subject_of(request: Request, notes: list[str]) -> Subject:
    """The model in the request's dtype and mode, and a call of it."""
    model, given = request.model, request.inputs
    if isinstance(model, dict):
        model = without_weights(request.name, model, request.dtype)
    else:
        if model is None:
            model, args, kwargs = from_factory(request.name, _on_meta)
            given = given or ((args, kwargs) if args or kwargs else None)
        if request.dtype is not None:
            nn.Module.to(model, request.dtype)
    if given and (request.tokens or request.batch):
        raise BridgeError("tokens and batch are for inferred inputs, and this model has its own")
    model.train(request.train)
    args, kwargs = given or _inferred(model, request, notes)
    floats = (p.dtype for p in model.parameters() if p.is_floating_point())
    dtype = next(floats, None) if request.dtype or not given else None

    def prepared(x: torch.Tensor) -> torch.Tensor:
        x = torch.ones_like(x, device="cpu") if x.is_meta else x.detach().cpu()
        return x.to(dtype) if dtype and x.dtype == torch.float32 else x

    return Subject(
        request.name, model, *pytree.tree_map_only(torch.Tensor, prepared, (args, kwargs))
    )


def _on_meta(factory: Any) -> Any:
    """One that reads values, or loads them, gets real tensors after all."""
    with contextlib.suppress(Exception), torch.device("meta"):
        return factory()
    return factory()


def _inferred(model: nn.Module, request: Request, notes: list[str]) -> tuple[Any, Any]:
    batch, config = request.batch or request.machine.chips, getattr(model, "config", None)
    if not hasattr(config, "get_text_config"):
        if not any(isinstance(module, nn.Embedding) for module in model.modules()):
            raise BridgeError(
                f"cannot infer inputs for {type(model).__name__}. Give them, as in --input "
                "8x3x224x224, or in Python as inputs=torch.empty(8, 3, 224, 224)"
            )
        return (torch.ones(batch, request.tokens or _TOKENS, dtype=torch.long),), {}
    kwargs: dict[str, Any] = example_inputs(model)
    if request.tokens and not kwargs.keys() & set(_TEXTS):
        raise BridgeError(f"{type(model).__name__} takes no text, so leave out tokens")
    positions = positions_of(config.get_text_config())  # type: ignore[union-attr]
    # A power of two, since some models count positions from 2.
    tokens = request.tokens or (
        2 ** int(math.log2(positions)) if 0 < positions < _TOKENS else _TOKENS
    )
    if 0 < positions < tokens:
        notes.append(f"the model's configuration provides for only {positions:,} positions")
    for name, x in kwargs.items():
        shape = (batch, tokens) if name in _TEXTS else (batch, *x.shape[1:])
        kwargs[name] = torch.ones(shape, dtype=x.dtype)
    if request.train:
        accepted = inspect.signature(model.forward).parameters
        text = kwargs.get("decoder_input_ids", kwargs.get("input_ids"))
        head = getattr(model, "get_output_embeddings", lambda: None)()
        if "labels" in accepted and text is not None and head is not None:
            kwargs["labels"] = text.clone()
        if getattr(config.get_text_config(), "use_cache", False):  # type: ignore[union-attr]
            kwargs["use_cache"] = False
    return (), kwargs


def loss(model: nn.Module, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The model's own loss. Without one, the mean square of its outputs stands in."""
    output = model(*args, **kwargs)
    if isinstance(output, dict) and output.get("loss") is not None:
        return output["loss"]
    leaves = [x for x in pytree.tree_leaves(output) if getattr(x, "requires_grad", False)]
    if not leaves:
        raise BridgeError("there is nothing to train: no output of the model needs a gradient")
    return torch.stack([x.float().square().mean() for x in leaves]).sum()
