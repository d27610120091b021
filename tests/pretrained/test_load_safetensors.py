"""load_safetensors is right, or refuses and changes nothing."""

import codecs
import copy

import pytest
import torch
from checkpoints import mixtral, same_model, saved, sharded, t5, tiny, weightless
from helpers import same, same_state
from safetensors.torch import save_file
from torch import nn

from torch_bridge import BridgeError, BridgeWarning, JittableModule


def loaded(model, path):
    fast = JittableModule(weightless(model), **sharded())
    fast.load_safetensors(path)
    return fast


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("build", [mixtral, t5, lambda: t5(own_head=True)])
def test_conversions_and_ties(build, original, tmp_path):
    model = build()
    same_model(loaded(model, saved(model, tmp_path, save_original_format=original)), model)


def test_a_tie_that_the_file_contradicts(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    fast, before, file = JittableModule(model), copy.deepcopy(model), tmp_path / "w.safetensors"
    save_file({"0.weight": torch.ones(2, 2), "1.weight": torch.eye(2)}, file)
    with pytest.raises(BridgeError, match="are one tensor in the model"):
        fast.load_safetensors(file)
    same_state(fast, before)
    save_file({"0.weight": torch.eye(2), "1.weight": torch.eye(2)}, file)
    fast.load_safetensors(file)
    assert torch.equal(fast.state_dict()["1.weight"], torch.eye(2))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.int32])
def test_codes_are_not_taken_for_weights(dtype, tmp_path):
    model = nn.Linear(4, 4, bias=False)
    fast, before = JittableModule(model), copy.deepcopy(model)
    scales = {"weight_s": torch.ones(4)} if dtype.is_floating_point else {}
    save_file({"weight": torch.ones(4, 4).to(dtype), **scales}, tmp_path / "model.safetensors")
    with pytest.raises(BridgeError, match="quantized"):
        fast.load_safetensors(tmp_path)
    same_state(fast, before)


def test_weights_that_were_only_rounded_to_float8(tmp_path):
    fast, weight = JittableModule(nn.Linear(4, 4, bias=False)), torch.randn(4, 4)
    save_file({"weight": weight.to(torch.float8_e4m3fn)}, tmp_path / "model.safetensors")
    fast.load_safetensors(tmp_path)
    assert torch.equal(fast.state_dict()["weight"], weight.to(torch.float8_e4m3fn).float())


def test_experts_that_are_missing_or_of_another_size(tmp_path):
    other = tiny("mixtral", num_local_experts=2, num_key_value_heads=2)
    with pytest.raises(BridgeError, match="has the shape"):
        loaded(mixtral(), saved(other, tmp_path))


def test_code_around_the_forward_gets_the_values(tmp_path, no_grad):
    class Model(nn.Linear):
        def generate(self, x, writes=False):
            if writes:
                self.bias.zero_()
            return self(nn.functional.linear(x.to(self.weight.device), self.weight.T))

    model, x = Model(4, 4), torch.randn(4, 4)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with torch.inference_mode():
        fast = JittableModule(Model(4, 4, device="meta"), **sharded())
        fast.load_safetensors(tmp_path)
    with pytest.raises(BridgeError, match="write_back"):
        fast.generate(x, writes=True)
    same(fast.generate(x), model.generate(x))
    assert fast._model.weight.is_meta


def test_folders_as_people_have_them(tmp_path):
    first, second = tiny(), tiny()
    index = saved(first, tmp_path, max_shard_size="4KB") / "model.safetensors.index.json"
    index.write_bytes(codecs.BOM_UTF8 + index.read_bytes())
    same_model(loaded(first, tmp_path), first)
    same_model(loaded(first, saved(second, tmp_path)), second)  # The index stays behind.
    index.write_text('{"weight_')
    same_model(loaded(first, tmp_path), second)
    with pytest.warns(BridgeWarning, match="two checkpoints"):  # The single file stays behind.
        same_model(loaded(second, saved(first, tmp_path, max_shard_size="4KB")), first)
