"""Shows a model its CPU tensors as CUDA tensors, so that capture meets what it would on a GPU."""

import collections
import contextlib
import ctypes
from pathlib import Path

import pytest
import torch

from torch_bridge.capture.inputs import Inputs
from torch_bridge.compat import torch_private
from torch_bridge.state import convert

CARD = torch.device("cuda", 0)
_CONVERTERS = ("stages.delivery", "drivers.calling.autograd")


@contextlib.contextmanager
def _device_guard():
    """Without a card, a fake CUDA tensor cannot even be indexed. The CPU's guard does nothing."""
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
        guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    except (OSError, ValueError):
        pytest.skip("this build of torch does not export its table of device guards")
    before, guards[1] = guards[1], guards[1 if torch.cuda.is_available() else 0]
    try:
        yield
    finally:
        guards[1] = before


def _run_backward(outputs, cotangents, *_, **__):
    """Autograd's own nodes, in its order. Its engine needs the streams of a real device."""
    pending = collections.defaultdict(dict)

    def send(node, number, gradient):
        if node is not None and gradient is not None:
            form, earlier = node._input_metadata[number], pending[node].get(number)
            gradient = gradient.sum_to_size(form.shape).to(form.dtype)
            pending[node][number] = gradient if earlier is None else earlier + gradient

    with torch.no_grad():
        for output, cotangent in zip(outputs, cotangents):
            send(output.grad_fn, output.output_nr, cotangent)
        while inner := [node for node in pending if not hasattr(node, "variable")]:
            node = max(inner, key=lambda node: node._sequence_nr())
            given = [pending[node].get(number) for number in range(len(node._input_metadata))]
            del pending[node]
            edges = node.next_functions
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                given = [
                    torch.zeros(form.shape, dtype=form.dtype, device=CARD) if g is None else g
                    for g, form in zip(given, node._input_metadata)
                ]
                found = node.apply(*given)[-len(edges) :]
            else:
                found = node(*given)
            for edge, gradient in zip(edges, found if isinstance(found, tuple) else [found]):
                send(*edge, gradient)
        for node, gradients in pending.items():
            node.variable.grad = gradients[0]


@contextlib.contextmanager
def shown_on_cuda():
    """Yields the devices that results were meant for. They stay on the CPU."""
    make, devices = Inputs._make, []

    def to_torch(array, device):
        devices.append(device)
        return convert.to_torch(array)

    with _device_guard(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Inputs, "_make", lambda *args: make(*args[:2], args[2]._replace(device=CARD)))
        if not torch.cuda.is_available():
            patch.setattr(torch_private, "run_backward", _run_backward)
        for module in _CONVERTERS:
            patch.setattr(f"torch_bridge.{module}.to_torch", to_torch)
        yield devices


@contextlib.contextmanager
def cuda_autocast():
    """`torch.autocast("cuda")` turns itself off where there is no card."""
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
