"""The engines under comparison. Each runs in a process of its own, and takes turns when told to."""

import functools
import gc
import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import timing, workloads

Call = Callable[[torch.Tensor], torch.Tensor]


def _bridge(model: torch.nn.Module, x: torch.Tensor, **options: Any) -> Call:
    from torch_bridge import JittableModule

    return JittableModule(model, device=x.device.type, **options)


def _inductor(model: torch.nn.Module, x: torch.Tensor) -> Call:
    return torch.compile(model, options={"freezing": True})


def _torchax(model: torch.nn.Module, x: torch.Tensor) -> Call:
    from torch_bridge.interop import import_torchax

    torchax = import_torchax()
    environment = torchax.default_env()
    with environment:
        jitted = torchax.interop.JittableModule(model.to("jax"))

    def call(x: torch.Tensor) -> torch.Tensor:
        given = environment.to_xla(x)
        with environment:
            result = jitted(given)
        return environment.j2t_copy(result.jax())

    return call


def _onnxruntime(model: torch.nn.Module, x: torch.Tensor) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    exported = torch.onnx.export(model, (x,), verbose=False).model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(exported, options)
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


ENGINES: dict[str, Callable[..., Call]] = {
    "eager": lambda model, x: model,
    "bridge": _bridge,
    "torchax": _torchax,
    "torch.compile": _inductor,
    "onnxruntime": _onnxruntime,
    "bridge-bfloat16": functools.partial(_bridge, precision="bfloat16"),
    "bridge-int8": functools.partial(_bridge, precision="int8"),
}


def _held_megabytes() -> float:
    gc.collect()
    return timing.resident_megabytes()


def _serve(pipe: Any, engine: str, workload: str, device: str, cache: str) -> None:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    os.environ.pop("TORCH_BRIDGE_CACHE_DIR", None)
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    # TF32 is PyTorch's default for convolutions on a GPU. The comparison is of float32.
    torch.backends.cudnn.allow_tf32 = False
    try:
        model, x = (part.to(device) for part in workloads.build(workload))
        made: list[Any] = []
        before = _held_megabytes()

        def first() -> None:
            made.append(ENGINES[engine](model, x))
            made.append(made[0](x))

        report = {"first_call_s": timing.seconds(first), "output": made[1].cpu().numpy()}
        pipe.send(report)
        while calls := pipe.recv():
            made[0](x)
            pipe.send([timing.seconds(lambda: made[0](x)) for _ in range(calls)])
        pipe.send({"peak_mb": timing.peak_megabytes(), "added_mb": _held_megabytes() - before})
    except Exception as error:  # A peer that cannot run a model is a result too.
        pipe.send({"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]})


class Worker:
    """An engine that has made its first call, from a cold start. `report` holds the outcome."""

    def __init__(self, engine: str, workload: str, device: str) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["benchmarks.engines", "transformers.modeling_utils", "jax"])
        self._pipe, theirs = context.Pipe()
        self._cache = tempfile.TemporaryDirectory()
        arguments = theirs, engine, workload, device, self._cache.name
        self._process = context.Process(target=_serve, args=arguments)
        self._process.start()
        theirs.close()
        self.report: dict[str, Any] = self._receive()

    def _receive(self) -> Any:
        try:
            return self._pipe.recv()
        except EOFError:
            return {"error": "the process died"}

    def time(self, calls: int) -> list[float]:
        """The seconds of some calls."""
        self._pipe.send(calls)
        return self._receive()

    def close(self) -> None:
        """Add the memory figures to the report, and stop."""
        if "error" not in self.report:
            self._pipe.send(0)
            self.report |= self._receive()
        self._process.join()
        self._cache.cleanup()
