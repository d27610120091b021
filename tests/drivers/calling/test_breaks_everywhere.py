"""Every architecture and every operator, in a call that has breaks."""

import copy
import warnings

import pytest
import torch
from architectures import ARCHITECTURES, assert_same_output
from helpers import Lambda
from opinfo_judge import compare, evaluator, name_of, operators, samples_of
from torch import nn

from torch_bridge import JittableModule
from torch_bridge.drivers.calling.breaks import mode

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.filterwarnings("ignore:.*has a break:torch_bridge.BridgeWarning"),
]


# That one raises while it is traced, and so runs eagerly.
@pytest.mark.parametrize("name", sorted(ARCHITECTURES.keys() - {"transformers.NystromformerModel"}))
@torch.no_grad()
def test_an_architecture_with_a_hook_that_uses_numpy(name):
    model, args, kwargs = ARCHITECTURES[name]()
    ran = []
    handles = [
        layer.register_forward_hook(lambda layer, *_: ran.append(layer))
        for layer in model.modules()
        if not list(layer.children()) and list(layer.parameters())
    ]
    want = model(*copy.deepcopy(args), **copy.deepcopy(kwargs))
    for handle in handles:
        handle.remove()

    def look(_, __, result):
        (result if isinstance(result, torch.Tensor) else result[-1][-1]).numpy()

    (ran[len(ran) // 2] if ran else model).register_forward_hook(look)
    fast = JittableModule(model)
    assert_same_output(fast(*args, **kwargs), want)
    assert fast.stats.breaks and not fast.stats.eager_calls


def _after_a_break(self, *tensors):
    self.weight.detach().numpy()
    result = self.operator(*(tensor.clone() for tensor in tensors))
    self.weight.exp().detach().numpy()
    return result


@pytest.mark.parametrize("kind", ["gradient", "float32"])
@pytest.mark.parametrize("op", operators("float32"), ids=name_of)
def test_an_operator_between_two_breaks(op, kind, monkeypatch):
    if kind == "gradient" and not op.supports_autograd:
        pytest.skip("it has no gradient")
    monkeypatch.setattr(mode, "FEWEST_ELEMENTS", 0)
    evaluate = evaluator(kind)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sample, module in samples_of(op, kind, seed=0, count=1):
            model = Lambda(_after_a_break, operator=module, weight=nn.Parameter(torch.ones(2)))
            try:
                want = evaluate(model, module.fresh())
            except (RuntimeError, TypeError, ValueError, IndexError):
                continue  # The database lists some samples that eager PyTorch refuses too.
            got = evaluate(JittableModule(model), module.fresh())
            compare(op, sample, module, evaluate, got, want)
