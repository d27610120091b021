"""Another platform's passes and rules, run on the CPU or lowered for that platform."""

import contextlib
import dataclasses
import re
from unittest import mock

import jax
import torch
from helpers import Lambda

from torch_bridge import JittableModule
from torch_bridge.compat import torch_private
from torch_bridge.state import convert
from torch_bridge.targets import TARGETS

ACCELERATORS = ["cuda", "tpu"]


@contextlib.contextmanager
def running_as(name, *faults):
    """Wrappers that are made inside run on the CPU what they would run on that platform."""
    here = dataclasses.replace(
        TARGETS[name], name="cpu", torch_device="cpu", interprets_pallas=True,
        faults=(*TARGETS[name].faults, *faults),
    )  # fmt: skip
    with mock.patch.dict(TARGETS, cpu=here):
        yield


@contextlib.contextmanager
def with_its_own_memory():
    """Wrappers that are made inside share no memory with torch, as on a TPU."""
    convert._home.cache_clear()
    try:
        with mock.patch.dict(TARGETS, cpu=dataclasses.replace(TARGETS["cpu"], torch_device=None)):
            yield
    finally:
        convert._home.cache_clear()


@contextlib.contextmanager
def crossings():
    """The list of the sizes in bytes of the tensors that go to JAX or come from it."""
    sizes = []

    def counting(function, is_export):
        def counted(value):
            result = function(value)
            sizes.append((value if is_export else result).nbytes)
            return result

        return counted

    with (
        mock.patch.object(torch_private, "to_dlpack", counting(torch_private.to_dlpack, True)),
        mock.patch.object(torch_private, "from_dlpack", counting(torch_private.from_dlpack, False)),
        mock.patch.object(torch, "from_numpy", counting(torch.from_numpy, False)),
    ):
        yield sizes


def wrapped(function, **options):
    return JittableModule(Lambda(lambda _, *args: function(*args)), **options)


def absent_tpu(devices=1):
    return jax.sharding.AbstractMesh((devices,), ("data",))


def for_a_tpu(function, *args):
    """The text of a function's program."""
    return wrapped(function, mesh=absent_tpu()).lower(*args).as_text()


def operations_on(dtype, text):
    """The names of the operations that have a type such as "i64" or "f64"."""
    lines = re.sub(r"dense<[^>]*> : tensor<\w+>,", "", text).splitlines()  # Those are attributes.
    lines = [line for line in lines if re.search(f"[<x](complex<)?{dtype}>", line)]
    return {name for line in lines for name in re.findall(r"(?:stablehlo|chlo)\.(\w+)", line)}
