"""Another platform's passes and rules, run on the CPU or lowered for that platform."""

import contextlib
import dataclasses
import re
from unittest import mock

import jax
from helpers import Lambda

from torch_bridge import JittableModule
from torch_bridge.targets import TARGETS

ACCELERATORS = ["cuda", "tpu"]


@contextlib.contextmanager
def running_as(name):
    """Wrappers that are made inside run on the CPU what they would run on that platform."""
    here = dataclasses.replace(
        TARGETS[name], name="cpu", torch_device="cpu", interprets_pallas=True
    )
    with mock.patch.dict(TARGETS, cpu=here):
        yield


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
