"""What the tests of kernels share."""

import contextlib
import copy
import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from helpers import grads, same

from torch_bridge import JittableModule
from torch_bridge.ir.dtypes import exact_dtype
from torch_bridge.ir.graph import inputs_of
from torch_bridge.kernels import attention, matmul, shipped
from torch_bridge.ops.lowering import Lowering
from torch_bridge.options import Options
from torch_bridge.passes import attention as attention_pass
from torch_bridge.passes import pipeline
from torch_bridge.passes.epilogues import fuse_epilogues
from torch_bridge.signature.arguments import Arguments
from torch_bridge.stages import Call, trace
from torch_bridge.targets import TARGETS
from torch_bridge.targets.cuda import HAS_TRITON
from torch_bridge.xla.status import Status

CUSTOM_CALLS = {"tpu": "tpu_custom_call", "cuda": "triton"}


def _require(form):
    if form == "triton" and not HAS_TRITON:
        pytest.skip("this release of JAX has no Triton form of Pallas")


@contextlib.contextmanager
def small_tiles(form="mosaic"):
    """The CPU interprets this form of the kernels, with tiles so small that tests need several."""
    _require(form)
    with (
        mock.patch.dict(TARGETS, cpu=dataclasses.replace(TARGETS["cpu"], pallas=form)),
        mock.patch.dict(matmul.BLOCKS, {form: dict.fromkeys("mnk", 16)}),
        mock.patch.dict(attention.BLOCKS, {form: (32, 16, 2**20), "xla": (16, 24, 2**20)}),
    ):
        try:
            yield
        finally:
            matmul._jitted.clear_cache()
            attention._jitted.clear_cache()


@contextlib.contextmanager
def attention_of(platform, *kernels):
    """The CPU interprets a platform's attention kernels, or some of them, from short lengths on."""
    target = TARGETS[platform]
    own = dataclasses.replace(
        TARGETS["cpu"],
        kernels=kernels or tuple(k for k in target.kernels if k.name.endswith("_ATTENTION")),
        pallas=target.pallas,
        pallas_dtypes=target.pallas_dtypes,
    )
    used = []

    def noted(call):
        def note(kernel, *arrays):
            is_ours = isinstance(kernel, attention.Attention)
            used.append(kernel.backend.form if is_ours else type(kernel).__name__.lower())
            return call(kernel, *arrays)

        return note

    with (
        small_tiles(target.pallas),
        mock.patch.dict(TARGETS, cpu=own),
        mock.patch.object(attention_pass, "_pays", lambda target, *_: bool(target.kernels)),
        mock.patch.object(shipped, "SPLASH_BLOCKS", (128, 128)),
        mock.patch.object(attention.Attention, "__call__", noted(attention.Attention.__call__)),
        mock.patch.object(shipped.Splash, "compute", noted(shipped.Splash.compute)),
        mock.patch.object(shipped.Cudnn, "compute", noted(shipped.Cudnn.compute)),
    ):
        try:
            yield used
        finally:
            shipped._jitted.clear_cache()


def squares(graph, queries, keys):
    """The nodes whose results have an element for each query and key."""
    specs = {node: node.meta.get("spec") for node in graph.nodes if node.op == "call_function"}
    return [n for n, s in specs.items() if getattr(s, "shape", ())[-2:] == (queries, keys)]


@contextlib.contextmanager
def final_graphs():
    """The graphs that leave the passes."""
    graphs = []

    def observe(name, graph):
        graphs[len(graphs) - (name != "captured") :] = [graph]

    with mock.patch.object(pipeline, "observers", [*pipeline.observers, observe]):
        yield graphs


def outcome(module, inputs, **kwargs):
    """The outputs, and the gradients of the inputs and parameters under a fixed cotangent."""
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    outputs = [y for y in jax.tree.leaves(module(*inputs, **kwargs)) if y.requires_grad]
    cotangents = [torch.arange(y.numel()).cos().view(y.shape).to(y) for y in outputs]
    torch.autograd.backward(outputs, cotangents)
    return outputs, [x.grad for x in inputs], list(grads(module).values())


def agree_with_gradients(module, *inputs, options=None, **tolerances):
    reference = copy.deepcopy(module)
    wrapped = JittableModule(module, strict=True, **(options or {}))
    same(outcome(wrapped, inputs), outcome(reference, inputs), **tolerances)
    return wrapped


def graph_of(module, *inputs):
    """The captured graph of a call without gradients."""
    with torch.no_grad():
        return trace(Call(JittableModule(module)._core, "forward", Arguments(inputs, {}))).graph


def imagined_device(platform):
    """Newer releases of JAX have to be told which GPU a kernel is for."""
    if platform != "cuda" or jax.__version_info__ < (0, 11):
        return contextlib.nullcontext()
    device = jax.sharding.AbstractDevice("NVIDIA H100", None, "gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def lowered_for(platform, module, *inputs):
    """The text of the forward and backward pass with the kernels on, lowered for a platform."""
    target = TARGETS[platform].under(Options(kernels="pallas"), "highest")
    _require(target.pallas)
    graph = fuse_epilogues(attention_pass.fuse_attention(graph_of(module, *inputs), (), target))
    specs = [node.meta["spec"] for node in inputs_of(graph)]
    structs = [jax.ShapeDtypeStruct(spec.shape, exact_dtype(spec.dtype)) for spec in specs]

    def total(*arrays):
        given = {node.meta["source"]: array for node, array in zip(inputs_of(graph), arrays)}
        results = Lowering(target).run(graph, given, Status())
        return sum(result.astype(np.float32).sum() for result in results)

    floats = [number for number, spec in enumerate(specs) if spec.dtype.is_floating_point]
    with jax.enable_x64(), imagined_device(platform):
        traced = jax.jit(jax.value_and_grad(total, floats)).trace(*structs)
        return traced.lower(lowering_platforms=(platform,)).as_text()
