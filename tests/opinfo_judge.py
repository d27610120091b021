"""Runs samples from PyTorch's operator database through the bridge, and compares with eager."""

import copy
import dataclasses
import random
import warnings

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

import torch_bridge as tb

# A seed would make a random operator a break, and leave its rule untested.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

MODES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "int64": torch.int64,
    "bool": torch.bool,
    "gradient": torch.float32,
}
# JAX has no sparse layouts or complex32, and the jiterator compiles CUDA source.
_NOT_DENSE = ("sparse", "jiterator", "chalf")
_RANDOM = (
    "rand", "dropout", "bernoulli", "multinomial", "normal", "uniform", "cauchy", "exponential_",
    "geometric", "rrelu", "fractional_max_pool", "lowrank", "multi_head_attention_forward",
)  # fmt: skip
_UNINITIALISED = ("empty", "resize")
# Vectors that are unique only up to sign, order or pivoting. tests/ops checks what they rebuild.
_AMBIGUOUS = {"svd", "linalg.svd", "linalg.eig", "linalg.eigvals", "linalg.eigh"}
_TIED_INDICES = {"topk", "mode", "kthvalue", "sort"}
_TOLERANCE = {torch.bfloat16: 1.6e-2, torch.float16: 2e-3}  # Two units in the last place.
_DEFAULT_TOLERANCE = 2e-4


@dataclasses.dataclass
class Verdict:
    """What became of an operator's samples."""

    samples: int = 0
    on_host: bool = False


def name_of(op):
    return ".".join(filter(None, (op.name, op.variant_test_name)))


def operators(mode):
    """The entries of the database that eager PyTorch runs in this mode."""
    dense = [op for op in database.op_db if not any(word in op.name for word in _NOT_DENSE)]
    found = [op for op in dense if MODES[mode] in op.supported_dtypes("cpu")]
    return [op for op in found if op.supports_autograd] if mode == "gradient" else found


class _Call(torch.nn.Module):
    """An operator applied to a sample, as a module that takes the sample's tensors."""

    def __init__(self, op, sample):
        super().__init__()
        function = getattr(op.op, "__wrapped__", op.op)
        call = (sample.input, *sample.args), sample.kwargs
        leaves, spec = pytree.tree_flatten(call, is_leaf=lambda x: isinstance(x, torch.Size))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]

        self.numbers = [x for x in leaves if type(x) in (int, float)]

        def run(given, numbers=None):
            numbers = iter(self.numbers if numbers is None else numbers)
            merged = [next(numbers) if type(x) in (int, float) else x for x in leaves]
            merged = [next(given) if isinstance(x, torch.Tensor) else x for x in merged]
            args, kwargs = pytree.tree_unflatten(merged, spec)
            return function(*args, **kwargs)

        def fresh():
            copies = copy.deepcopy([x.detach() for x in tensors])  # This keeps the strides.
            return [new.requires_grad_(old.requires_grad) for new, old in zip(copies, tensors)]

        self.run, self.fresh = run, fresh
        self.dense = all(x.layout is torch.strided for x in tensors)

    def forward(self, *tensors):
        return self.run(iter(tensors))


def _results(module, tensors):
    out = module(*tensors)
    leaves = pytree.tree_leaves(list(out) if isinstance(out, (tuple, list)) else out)
    return [torch.as_tensor(x) for x in leaves]


def _gradients(module, tensors):
    results = [x for x in _results(module, tensors) if x.requires_grad]
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in results]
    leaves = [x for x in tensors if x.requires_grad]
    return list(torch.autograd.grad(results, leaves, weights, materialize_grads=True))


def _has_definite_values(op, sample):
    indefinite = any(word in op.name + "_" for word in _RANDOM + _UNINITIALISED)
    return not (indefinite or op.name in _AMBIGUOUS or sample.kwargs.get("dropout_p"))


def _assert_close(got, want):
    tolerance = 0
    if want.is_floating_point() or want.is_complex():
        tolerance = _TOLERANCE.get(want.dtype, _DEFAULT_TOLERANCE)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)


def _in_float64(tensor):
    if not tensor.is_floating_point():
        return tensor
    return tensor.detach().double().requires_grad_(tensor.requires_grad)


def _assert_as_accurate(got, want, exact):
    """Where rounding makes eager itself inexact, the bridge has to be about as near the truth."""
    finite = want.isfinite()
    _assert_close(got[~finite], want[~finite])
    ours, theirs = ((x.double() - exact)[finite].norm() for x in (got, want))
    assert ours <= 2 * theirs, f"an error of {ours:.3g} against float64; eager has {theirs:.3g}"


def compare(op, sample, module, evaluate, got, want):
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in want]
    if not _has_definite_values(op, sample):
        return
    unstable = op.name in _TIED_INDICES and not sample.kwargs.get("stable")
    for number, (ours, theirs) in enumerate(zip(got[:1] if unstable else got, want)):
        try:
            _assert_close(ours, theirs)
        except AssertionError:
            if theirs.dtype not in (torch.bfloat16, torch.float32):
                raise
            exact = evaluate(module, [_in_float64(x) for x in module.fresh()])[number]
            _assert_as_accurate(ours, theirs, exact)


def evaluator(mode):
    """`evaluate(module, tensors)` gives what is compared in this mode."""
    return _gradients if mode == "gradient" else _results


def samples_of(op, mode, seed, count, suits=None):
    """Some samples, drawn by the seed, each with its module. One of its tensors `suits`."""
    torch.manual_seed(seed)
    inputs = list(op.sample_inputs("cpu", MODES[mode], requires_grad=mode == "gradient"))
    if suits is not None:
        modules = ((sample, _Call(op, sample)) for sample in inputs)
        inputs = [x for x, module in modules if module.dense and any(map(suits, module.fresh()))]
    drawn = random.Random(seed).sample(inputs, min(count, len(inputs)))
    return [(sample, module) for sample in drawn if (module := _Call(op, sample)).dense]


def judge(op, mode, seed, samples):
    """Raise unless some samples of the operator, drawn by the seed, agree with eager."""
    verdict, evaluate = Verdict(), evaluator(mode)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sample, module in samples_of(op, mode, seed, samples):
            try:
                want = evaluate(module, module.fresh())
            except (RuntimeError, TypeError, ValueError, IndexError):
                continue  # The database lists some samples that eager PyTorch refuses too.
            fast = tb.JittableModule(module)
            compare(op, sample, module, evaluate, evaluate(fast, module.fresh()), want)
            verdict.samples += 1
            verdict.on_host |= bool(fast.stats.host_operators or fast.stats.eager_calls)
    return verdict
