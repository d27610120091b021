"""`verify`: one call in eager PyTorch and in JAX, from the same state, compared."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch
from torch import nn

from torch_bridge.capture.trace import ModelError, Trace, draw_seed
from torch_bridge.capture.values import Evaluator
from torch_bridge.diagnosis.compare import compare, named_leaves, tolerance_for
from torch_bridge.diagnosis.divergence import first_divergence
from torch_bridge.diagnosis.report import Report
from torch_bridge.errors import BridgeError, BridgeWarning, Untraceable
from torch_bridge.in_place import handle_of, wrapper_of
from torch_bridge.ir.graph import Spec, is_random, outputs_of
from torch_bridge.module import JittableModule
from torch_bridge.ops.lowering import Lowering, key_from_seed
from torch_bridge.passes.pipeline import chosen
from torch_bridge.signature.arguments import Arguments
from torch_bridge.signature.effects import Snapshot
from torch_bridge.signature.subclasses import has_parts, taken_apart
from torch_bridge.signature.surroundings import Surroundings
from torch_bridge.signature.template import Builder, Flattener
from torch_bridge.stages import Call, Core, trace
from torch_bridge.stages.compiler import host_operators
from torch_bridge.stages.delivery import deliver
from torch_bridge.state.convert import copy_to_torch
from torch_bridge.xla.turns import refuse_if_forked


def verify(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Compare `model(*args, **kwargs)` in JAX with eager PyTorch: outputs, arguments and state.

    The model may be plain, or wrapped, in which case its options apply. It and the arguments end
    as they began. The report is true if all agrees. Otherwise it names the first operator that
    diverges, with its module path and source line.
    """
    refuse_if_forked()
    if not isinstance(model, nn.Module):
        raise BridgeError(f"verify takes a torch.nn.Module, not {type(model).__name__}")
    # A wrapper of our own, so that the user's keeps its arrays and its counters.
    if isinstance(model, JittableModule) or handle_of(model) is not None:
        model = wrapper_of(model)
        with model._core.lock:  # Inside it, a model from `jit` runs as it was.
            return _verify(copy.copy(model), args, kwargs)
    return _verify(JittableModule(model), args, kwargs)


def _verify(fast: JittableModule, args: Any, kwargs: Any) -> Report:
    core = fast._core
    trial = _Trials(core.model, args, kwargs)

    want = trial.outcome(core.model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BridgeWarning)
        got = trial.outcome(functools.partial(_in_jax, fast))
    dtypes = [leaf.dtype for leaf in want.values() if isinstance(leaf, torch.Tensor)]
    if core.options.precision is not None:
        dtypes.append(torch.bfloat16)
    captured = None if core.stats.eager_calls or core.stats.breaks else _capture(core, trial)
    notes = []
    if captured is not None:
        graph = captured[1].graph
        specs = (node.meta.get("spec") for node in graph.nodes)
        dtypes += [spec.dtype for spec in specs if isinstance(spec, Spec)]
        if is_random(graph):
            want = _graph_in_torch(*captured, trial)
            got = {path: leaf for path, leaf in got.items() if path.startswith("output")}
            notes.append(
                "the call draws random numbers, and JAX's are not PyTorch's. So only the outputs "
                "were compared, with those of the captured operators in PyTorch on JAX's draws"
            )
    tolerance = tolerance_for(dtypes)
    comparison = compare(got, want, tolerance)
    report = Report(comparison.error, tolerance, comparison.difference, notes=notes)
    report.ties = core.store.ties()
    slow = [str(warning.message) for warning in caught if warning.category is BridgeWarning]
    report.fallbacks = [message for message in slow if "has no JAX rule" not in message]
    if captured is not None:
        _add_findings(report, core, *captured, trial, want)
    return report


def _in_jax(fast: JittableModule, /, *args: Any, **kwargs: Any) -> Any:
    result = fast(*args, **kwargs)
    fast.write_back()
    return result


class _Trials:
    """Makes one call again and again, each time from the same state and on fresh arguments."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if any(
            nn.parameter.is_lazy(t) or t.is_meta
            for t in model.state_dict().values()
            if isinstance(t, torch.Tensor)
        ):
            raise BridgeError(
                "verify runs the model in eager PyTorch, and some of its tensors have no values "
                "there. Load its weights on the CPU, and call a lazy module once, first"
            )
        self._model, self._flat = model, Flattener()
        self._template = self._flat.describe((args, kwargs))
        self._around = Surroundings([model, *self._flat.code])
        self._tensors = [tensor for tensor in self._around.tensors if not has_parts(tensor)]
        self._values = [tensor.detach().clone() for tensor in self._tensors]

    def arguments(self) -> Any:
        """Copies of `(args, kwargs)`, with tensors in the place of arrays."""
        tensors = [
            value.detach().clone().requires_grad_(value.requires_grad).clone()
            if isinstance(value, torch.Tensor)
            else copy_to_torch(value)
            for value in self._flat.tensors
        ]
        return Builder(tensors, self._flat.code, originals=self._flat.objects).build(self._template)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Whatever happens inside to the model, the arguments or the generator is taken back."""
        snapshot = Snapshot(self._flat.objects + self._around.objects, self._around.global_names)
        try:
            with torch.random.fork_rng(devices=[], device_type="cpu"):
                yield
        finally:
            snapshot.restore()
            for tensor, value in zip(self._tensors, self._values):
                if tensor.layout is torch.strided and not _identical(tensor, value):
                    with torch.inference_mode(tensor.is_inference()):
                        if (tensor.shape, tensor.dtype) == (value.shape, value.dtype):
                            tensor.data.copy_(value)
                        else:
                            tensor.data = value.clone()

    def outcome(self, function: Callable[..., Any]) -> dict[str, Any]:
        """What a call returns, and what it leaves in its arguments and in the model's tensors."""
        with self.undone():
            args, kwargs = self.arguments()
            found = named_leaves(function(*args, **kwargs), "output")
            found |= named_leaves(args, "args") | named_leaves(kwargs, "kwargs")
            before = dict(zip(map(id, self._tensors), self._values))
            named = *self._model.named_parameters(), *self._model.named_buffers()
            for name, tensor in taken_apart(named):
                old = before.get(id(tensor))
                unchanged = old is not None and _identical(tensor, old)
                found[f"the model's {name}"] = old if unchanged else tensor.detach().clone()
            return found


def _identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.layout is not torch.strided or (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _capture(core: Core, trial: _Trials) -> tuple[Call, Trace] | None:
    args, kwargs = trial.arguments()
    with trial.undone(), core.locked():
        try:
            call = Call(core, "forward", Arguments(args, kwargs))
            call.seed = draw_seed()
            call.key = call.key._replace(layouts=())  # The model sees the arguments' own strides.
            return call, trace(call, recovers=True)
        except (Untraceable, ModelError):
            return None


def _evaluator(call: Call) -> Evaluator:
    return Evaluator(call.tensor, lambda: call.seed)


def _graph_in_torch(call: Call, trace: Trace, trial: _Trials) -> dict[str, Any]:
    """The output that the captured operators give in PyTorch."""
    outputs = _evaluator(call)(outputs_of(trace.graph), "")
    with trial.undone():
        results = [outputs[result.position] for result in trace.results]
        return named_leaves(deliver(call, trace, results), "output")


def _add_findings(
    report: Report, core: Core, call: Call, trace: Trace, trial: _Trials, want: Any
) -> None:
    report.missing_operators = host_operators(trace.graph)
    report.fallbacks += [
        f"the program is specialised to the value read at {line}, and checks it on each call"
        for line in dict.fromkeys(trace.guesses)
    ]
    report.donated = [
        (call.slot(write.source).name or "a tensor attribute")
        if call.is_state(write.source)
        else f"a copy of tensor {write.source} of the arguments"
        for write in trace.writes
    ]
    report.donated += [
        f"all {kind}, by extra_jit_args"
        for position, kind in enumerate(("params", "buffers"))
        if core.options.donates(position, kind)
    ]
    if report.ok:
        return
    with jax.enable_x64():
        lowering = Lowering(core.compiler.target(), key_from_seed(call.seed))
        report.divergence = first_divergence(
            trace.graph, _evaluator(call), lowering, report.tolerance
        )
    if report.divergence is None:
        outputs = {path: leaf for path, leaf in want.items() if path.startswith("output")}
        captured = compare(_graph_in_torch(call, trace, trial), outputs, report.tolerance)
        cause = (
            "the captured operators give another result than the model's code, in PyTorch too. "
            "Does the code read something that changes by itself, such as a clock or a file?"
            if captured.difference
            else _guilty_pass(core, trial, want, report.tolerance)
        )
        report.notes.append(f"no single operator causes the difference: {cause}")


def _guilty_pass(core: Core, trial: _Trials, want: Any, tolerance: float) -> str:
    """Leaves out one pass after the other."""
    for name in chosen(core.compiler.target(), core.options):
        options: Any = vars(core.options) | {"skip_passes": (*core.options.skip_passes, name)}
        with warnings.catch_warnings(action="ignore", category=BridgeWarning):
            got = trial.outcome(functools.partial(_in_jax, JittableModule(core.model, **options)))
        if not compare({path: got.get(path) for path in want}, want, tolerance).difference:
            return f"it goes away without the pass {name!r}. skip_passes={name!r} leaves that out"
    return "it arises when the operators are optimised and compiled together"
