"""Turns the MODEL of a command into a module and a call of it."""

import os
import pkgutil
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from torch_bridge.diagnosis.examples import described_input, example_inputs
from torch_bridge.diagnosis.pretrained import load_pretrained
from torch_bridge.errors import BridgeError


class Subject(NamedTuple):
    """A model, and arguments for it."""

    name: str
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __str__(self) -> str:
        def show(value: Any) -> str:
            if not isinstance(value, torch.Tensor):
                return type(value).__name__
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"

        inputs = [*map(show, self.args), *(f"{k}={show(v)}" for k, v in self.kwargs.items())]
        count = sum(parameter.numel() for parameter in self.model.parameters())
        return (
            f"model: {self.name} ({type(self.model).__name__}, {count:,} parameters)\n"
            f"inputs: {', '.join(inputs)}"
        )


def find_subject(name: str, inputs: Sequence[str] = ()) -> Subject:
    """For a name on the hub, a folder or "package.module:factory". `inputs` replace its own."""
    described = list(map(described_input, inputs))
    if re.fullmatch(r"[\w.]+:[\w.]+", name) and not os.path.isdir(name):
        model, args, kwargs = _from_factory(name)
    elif os.path.isfile(name):
        raise BridgeError(
            f"{name} is a file. Pass a folder with config.json and model.safetensors, a name on "
            "the Hugging Face hub, or package.module:function"
        )
    else:
        model, args, kwargs = load_pretrained(name), (), {}
    if described:
        args = tuple(tensor for keyword, tensor in described if keyword is None)
        kwargs = {keyword: tensor for keyword, tensor in described if keyword is not None}
    return Subject(name, model, args, kwargs if args or kwargs else example_inputs(model))


def _from_factory(name: str) -> tuple[nn.Module, tuple[Any, ...], dict[str, Any]]:
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise BridgeError(
            f"cannot import {name}: {error}. The module has to be installed, or in this folder"
        ) from None
    made = factory() if callable(factory) and not isinstance(factory, nn.Module) else factory
    match made:
        case nn.Module():
            return made, (), {}
        case (nn.Module() as model, tuple() | list() as args, Mapping() as kwargs):
            return model, tuple(args), dict(kwargs)
        case (nn.Module() as model, tuple() | list() as args):
            return model, tuple(args), {}
        case (nn.Module() as model, Mapping() as kwargs):
            return model, (), dict(kwargs)
        case (nn.Module() as model, *args):
            return model, tuple(args), {}
    raise BridgeError(
        f"{name} gives {type(made).__name__}. It has to return a torch.nn.Module, (model, args), "
        "(model, kwargs) or (model, args, kwargs)"
    )
