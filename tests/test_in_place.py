"""`jit`, and the wrapper where a library treats it as the model."""

import copy
import functools
import gc
import inspect
import io
import pickle
import threading
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import Lambda, grads, mlp, needs_torchscript, products_in_torch, same
from language_models import causal, prompts
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_bridge as tb

X = torch.linspace(-1, 1, 8).view(2, 4)


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.weight, self.scale = mlp(), nn.Parameter(torch.randn(3, 3)), 2.0

    def forward(self, x, shift=0.0):
        return self.encoder(x) @ self.weight * self.scale + shift

    def by_call(self, x):
        return torch.from_numpy(self(x).detach().numpy())

    def by_forward(self, x):
        return self.forward(x)

    def by_submodule(self, x):
        return self.encoder[2](self.encoder[0](x))

    def itself(self):
        return self

    def twin(self):
        return copy.deepcopy(self)


def compiled_and_eager(**options):
    model = Coder()
    return tb.jit(copy.deepcopy(model), **options), model


def is_compiled(call, want):
    same(call(), want)
    assert not products_in_torch(call)


def test_it_stays_the_same_module():
    model = Coder()
    keys, weight, want = list(model.state_dict()), model.weight, model(X)
    signature, text = inspect.signature(model.forward), repr(model)
    assert tb.jit(model) is tb.jit(model) is model
    assert type(model) is Coder and list(model.state_dict()) == keys and model.weight is weight
    assert inspect.signature(model.forward) == signature and repr(model) == text
    is_compiled(lambda: model(X), want)
    assert tb.wrapper_of(model).stats.compiles == 1
    same(tb.wrapper_of(model)(X), want)
    assert tb.wrapper_of(model).stats.traces == 1


@pytest.mark.parametrize("method", ["by_call", "by_forward", "by_submodule"])
def test_its_own_methods_make_compiled_calls(method):
    model, reference = compiled_and_eager()
    is_compiled(lambda: getattr(model, method)(X), getattr(reference, method)(X))


def test_hooks_run_once_and_only_around_a_call():
    model, reference = compiled_and_eager()
    for module in (model, reference):
        module.register_forward_hook(lambda m, args, out: out + 1)
        module.encoder.register_forward_pre_hook(lambda m, args: args[0] * 2)
    is_compiled(lambda: model(X), reference(X))
    same(model.forward(X), reference.forward(X))
    same(model.encoder(X), reference.encoder(X))


def test_the_classs_own_call_runs_once():
    class Doubled(nn.Linear):
        def __call__(self, x):
            return super().__call__(x) * 2

    model = Doubled(4, 3)
    want = model(X)
    is_compiled(functools.partial(tb.jit(model), X), want)


@pytest.mark.parametrize("prepare", [tb.jit, tb.JittableModule])
def test_a_replaced_forward_is_followed(prepare):
    reference = Coder()
    model = prepare(copy.deepcopy(reference))
    want, before = model(X), model.forward
    model.forward = lambda x: before(x) @ torch.eye(3) * 2
    is_compiled(lambda: model(X), want * 2)
    inner = before.__func__  # As accelerate does it.
    model.forward = types.MethodType(lambda self, x: inner(self, x) + 1, model)
    handle = model.register_forward_hook(lambda m, args, out: out * 3)
    is_compiled(lambda: model(X), (want + 1) * 3)
    handle.remove()
    twin = copy.deepcopy(model)
    twin.scale = 4.0
    same(twin(X), want * 2 + 1)
    model.forward = before
    is_compiled(lambda: model(X), want)


def test_a_patch_of_the_class_is_followed(monkeypatch):
    model, _ = compiled_and_eager()
    model(X)
    monkeypatch.setattr(Coder, "forward", lambda self, x: x + 1)
    same(model(X), X + 1)


def _through_a_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, _through_a_file])
def test_a_copy_is_compiled_with_its_own_weights(clone):
    model = tb.jit(mlp(), max_variants=3)
    want, twin = model(X), clone(model)
    nn.init.zeros_(twin[2].weight), nn.init.zeros_(twin[2].bias)
    for call in (twin, twin.forward):
        is_compiled(functools.partial(call, X), want * 0)
    is_compiled(lambda: twin[2](torch.ones(2, 8)), want * 0)
    same(model(X), want)
    assert tb.wrapper_of(twin)._core.options.max_variants == 3


def test_a_parametrized_module_copies_too():
    model = tb.jit(nn.utils.parametrizations.weight_norm(nn.Linear(4, 3, bias=False)))
    want, twin = model(X), copy.deepcopy(model)
    twin.parametrizations.weight.original0.data *= 2
    is_compiled(lambda: twin(X), want * 2)


def test_a_shallow_copy_and_a_copy_of_a_part_are_their_own():
    model, reference = compiled_and_eager()
    shallow, part = copy.copy(model), pickle.loads(pickle.dumps(model.encoder))
    shallow.scale = 4.0
    same(shallow(X), reference(X) * 2)
    same(part(X), reference.encoder(X))
    assert b"torch_bridge" not in pickle.dumps(part)


def test_unjit_leaves_nothing_behind():
    model = Coder()
    names = [set(vars(module)) for module in model.modules()]
    want = tb.jit(model)(X)
    assert tb.unjit(model) is model and [set(vars(module)) for module in model.modules()] == names
    same(model(X), want)
    assert products_in_torch(lambda: model(X))
    with pytest.raises(tb.BridgeError, match="not compiled in place"):
        tb.wrapper_of(model)


def test_bad_arguments_change_nothing():
    model, reference = compiled_and_eager()
    wrapper = tb.wrapper_of(model)
    for value, options, words in [
        (model, {"bucket": "auto"}, "jit has no option 'bucket'. Is buckets meant"),
        (model, {"kernels": "best"}, "not one of"),
        (print, {}, "takes a torch.nn.Module"),
        (wrapper, {}, "compiled already"),
    ]:
        with pytest.raises(tb.BridgeError, match=words):
            tb.jit(value, **options)
    assert tb.wrapper_of(model) is wrapper
    assert tb.wrapper_of(tb.jit(model, strict=True)) is not wrapper
    same(model(X), reference(X))


def test_a_part_that_is_kept_does_not_keep_the_model():
    model, reference = compiled_and_eager()
    model(X)
    held, part = weakref.ref(model), model.encoder
    del model
    gc.collect()
    assert held() is None
    same(part(X), reference.encoder(X))


def test_a_submodule_that_moves_or_is_new_is_right():
    model = tb.jit(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    first, second = model
    model[0], model[1] = second, nn.Linear(4, 4)
    model(X)
    for layer in (second, model[1]):
        is_compiled(functools.partial(layer, X), F.linear(X, layer.weight, layer.bias))
    same(first(X), F.linear(X, first.weight, first.bias))


@pytest.mark.slow
def test_a_break_runs_its_submodules_as_steps_also_from_a_thread():
    def body(self, x):
        found = []
        thread = threading.Thread(target=lambda: found.append(self.layers(torch.ones(2, 4))))
        x = torch.from_numpy(self.layers(x).numpy() * 2)
        thread.start(), thread.join()
        return x + found[0]

    model = Lambda(body, layers=mlp().requires_grad_(False))
    want = model(X)
    with pytest.warns(tb.BridgeWarning):
        same(tb.jit(model)(X), want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_submodule_repeats_its_dropout(reentrant):
    reference = nn.Sequential(nn.Sequential(nn.Linear(4, 64), nn.Dropout()))
    model = tb.jit(copy.deepcopy(reference))
    for module in (model, reference):
        torch.manual_seed(0)
        x = X.clone().requires_grad_()
        checkpoint(module[0], x, use_reentrant=reentrant).square().sum().backward()
    same(grads(model), grads(reference))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda m: torch.compile(m, backend="eager", fullgraph=True),
        lambda m: torch.export.export(m, (X,)).module(),
        lambda m: torch.jit.trace(m, X, check_trace=False),
        pytest.param(lambda m: torch.jit.script(tb.unjit(m)), marks=needs_torchscript),
        tb.JittableModule,
        lambda m: tb.jit(nn.Sequential(m)),
    ],
)
def test_other_tracers_see_the_model(convert):
    reference = mlp()
    same(convert(tb.jit(copy.deepcopy(reference)))(X * 2), reference(X * 2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@needs_torchscript
def test_torchscript_is_told_the_way_out():
    with pytest.raises(tb.BridgeError, match="unjit"):
        torch.jit.script(tb.jit(mlp()))


def test_verify_compares_it_with_eager():
    model, _ = compiled_and_eager(precision="bfloat16")
    assert tb.verify(model, X).error > 1e-5 and not tb.wrapper_of(model).stats.traces


@pytest.mark.slow
def test_generate_decodes_on_the_device():
    model, prompt = causal(), prompts(5)
    want = model.generate(**prompt, max_new_tokens=6)
    tb.jit(model)
    is_compiled(lambda: model.generate(**prompt, max_new_tokens=6), want)
    assert tb.wrapper_of(model).stats.compiles == 2
    same(copy.deepcopy(model).generate(**prompt, max_new_tokens=6), want)
    same(tb.JittableModule(model).generate(**prompt, max_new_tokens=6), want)


@pytest.mark.parametrize("method", ["by_call", "by_forward"])
def test_a_wrappers_methods_call_the_compiled_forward(method):
    model = Coder()
    fast = tb.JittableModule(model)
    is_compiled(lambda: getattr(fast, method)(X), getattr(model, method)(X))
    assert fast.itself() is model and type(fast.twin()) is Coder
    assert products_in_torch(lambda: model(X))


def test_a_wrappers_method_sees_the_model_as_it_is():
    class Keeper(Coder):
        _path, _run = "mine", "too"

        def look(self):
            self.forward = lambda x: x + 1
            return self._path, self._run, self.__class__, type(type(self)()), self(X)

    model = Keeper()
    same(tb.JittableModule(model).look(), ("mine", "too", Keeper, Keeper, X + 1))
    same(model(X), X + 1)


def test_a_wrapper_passes_for_a_librarys_model_only():
    model = causal()
    fast = tb.JittableModule(model)
    assert isinstance(fast, type(model)) and type(fast) is tb.JittableModule
    assert type(pickle.loads(pickle.dumps(fast))) is tb.JittableModule
    assert not isinstance(tb.JittableModule(mlp()), nn.Sequential)
