"""What sharding="auto" chooses, from a model's plan and from its graph. Nothing is compiled."""

import itertools

import jax
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import Lambda
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P
from language_models import bert, causal, t5
from torch import nn

from torch_bridge import JittableModule, to_jax
from torch_bridge.signature.arguments import Arguments
from torch_bridge.stages import Call, trace

IDS = torch.arange(12).view(2, 6)
COLUMN, ROW = P("model", "data"), P("data", "model")


def layout(model, *args, mesh=None, **kwargs):
    """The specs by name: after a trace if there are arguments, and otherwise before."""
    sizes = mesh or {"data": 2, "model": 2}
    fast = JittableModule(
        model, mesh=AbstractMesh(tuple(sizes.values()), tuple(sizes)), sharding="auto"
    )
    if args:
        with fast._core.locked():
            trace(Call(fast._core, "forward", Arguments(args, kwargs)))
    return {name: slot.sharding.spec for name, slot in fast._core.store.slots("params").items()}


def split(specs, *ends):
    """For the names with each ending, the one axis that `model` alone splits, or None."""
    found = []
    for end in ends:
        matching = [tuple(spec) for name, spec in specs.items() if name.endswith(end)]
        (axis,) = {spec.index("model") if "model" in spec else None for spec in matching}
        found.append(axis)
    return found


def weights(*layers):
    return [f"{layer}.weight" for layer in layers]


def without_plan(model):
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.tp_plan = module.ep_plan = None
    return model


def both_ways(model, **options):
    """Its layouts by its plan and by its graph."""
    return layout(model, **options), layout(without_plan(model), IDS, **options)


def mlp(*sizes):
    layers = [(nn.Linear(*pair), nn.GELU()) for pair in itertools.pairwise(sizes)]
    return nn.Sequential(*[layer for pair in layers for layer in pair])


def test_a_plan_is_read_before_any_call_also_inside_another_module():
    with torch.device("meta"):
        inner = causal(vocab_size=64, attention_bias=True, tie_word_embeddings=True)
        specs = layout(nn.ModuleDict({"inner": inner, "head": nn.Linear(16, 4)}))
    assert specs["inner.model.layers.1.mlp.up_proj.weight"] == COLUMN
    assert specs["inner.model.layers.1.mlp.down_proj.weight"] == ROW
    assert split(specs, "q_proj.bias", "o_proj.bias", "embed_tokens.weight") == [0, None, 0]
    assert specs["head.weight"] == P(None, ("model", "data"))


@pytest.mark.parametrize(
    ("shards", "axes"), [(2, [0, 0, 1, 0]), (4, [0, None, 1, 0]), (8, [None, None, None, 0])]
)
def test_no_head_is_cut(shards, axes):
    for specs in both_ways(causal(num_hidden_layers=1), mesh={"data": 2, "model": shards}):
        assert split(specs, *weights("q_proj", "k_proj", "o_proj", "up_proj")) == axes


def test_a_plan_of_ones_own_with_transposed_weights():
    model = causal("gpt2")
    model.tp_plan = {"transformer.h.*.mlp.c_fc": "colwise", "transformer.h.*.mlp.c_proj": "rowwise"}
    assert split(layout(model), "c_fc.weight", "c_fc.bias", "mlp.c_proj.weight") == [1, 0, 0]


@pytest.mark.slow
def test_adapters_follow_their_layers():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"])
    parts = "base_layer", "lora_A.default", "lora_B.default"
    for specs in both_ways(peft.get_peft_model(causal(), config)):
        assert split(specs, *weights(*(f"q_proj.{part}" for part in parts))) == [0, None, 0]
        assert split(specs, *weights(*(f"o_proj.{part}" for part in parts))) == [1, 1, None]


def test_experts_are_split_by_expert():
    for specs in both_ways(causal("mixtral", num_local_experts=4, num_hidden_layers=1)):
        assert split(specs, "experts.gate_up_proj", "experts.down_proj") == [0, 0]


def test_pairs_are_found_by_dataflow():
    specs = layout(mlp(8, 32, 8, 32, 8), torch.ones(2, 8))
    assert [specs[name] for name in weights(0, 2, 4, 6)] == [COLUMN, ROW, COLUMN, ROW]
    assert split(specs, "0.bias", "2.bias") == [0, None]


def test_a_residual_stream_is_not_taken_for_a_pair():
    def forward(m, x):
        x = m.first(x)
        return m.last(x + m.block(x))

    model = Lambda(forward, first=nn.Linear(4, 8), block=mlp(8, 32, 8), last=nn.Linear(8, 8))
    specs = layout(model, torch.ones(2, 4))
    assert split(specs, *weights("first", "block.0", "block.2", "last")) == [None, 0, 1, None]


@pytest.mark.parametrize(
    ("between", "width", "axes"),
    [
        (lambda x: F.layer_norm(x, [32]), 32, [None, None]),
        (lambda x: x.softmax(-1), 32, [None, None]),
        (lambda x: x.softmax(0), 32, [0, 1]),
        (lambda x: torch.mul(*x.chunk(2, -1)).repeat_interleave(2, -1), 32, [0, 1]),
        (torch.relu, 33, [None, None]),
        (torch.relu, 2, [None, None]),
    ],
)
def test_what_lies_between_decides(between, width, axes):
    layers = {"up": nn.Linear(8, width), "down": nn.Linear(width, 8)}
    model = Lambda(lambda m, x: m.down(between(m.up(x))), **layers)
    assert split(layout(model, torch.ones(2, 8)), *weights("up", "down")) == axes


def test_torchs_own_transformer():
    model = nn.TransformerDecoderLayer(16, 4, 32)
    specs = layout(model, torch.ones(5, 2, 16), torch.ones(7, 2, 16))
    ends = "in_proj_weight", "in_proj_bias", *weights("out_proj", "linear1", "linear2")
    assert split(specs, *ends) == [0, 0, 1, 0, 1]


def _vit():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "image_size": 16, "patch_size": 8}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    return layout(transformers.ViTModel(config), torch.ones(2, 3, 16, 16))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chosen", "axes"),
    [
        (
            lambda: layout(causal("gpt2", vocab_size=64, attn_implementation="eager").train(), IDS),
            {"c_attn": 1, "c_fc": 1, "c_proj": 0, "wte": 0, "wpe": None},
        ),
        (
            lambda: layout(bert(), IDS),
            {"key": 0, "intermediate.dense": 0, "output.dense": 1, "position_embeddings": None},
        ),
        (lambda: layout(t5(), IDS, decoder_input_ids=IDS), {".q": 0, ".o": 1, ".wi": 0, ".wo": 1}),
        (
            lambda: layout(without_plan(causal("phi3")), IDS),
            {"qkv_proj": 0, "o_proj": 1, "gate_up_proj": 0, "down_proj": 1},
        ),
        (_vit, {"v_proj": 0, "o_proj": 1, "fc1": 0, "fc2": 1}),
    ],
    ids=["gpt2", "bert", "t5", "phi3", "vit"],
)
def test_transformers_without_a_plan(chosen, axes):
    assert split(chosen(), *weights(*axes)) == list(axes.values())


@pytest.mark.parametrize(
    ("mesh", "spec"),
    [
        ({"data": 4}, P("data")),
        ({"model": 4}, P("model")),
        ({"data": 4, "model": 1}, P("data")),
        ({"data": 1, "model": 1}, P()),
        ({"model": 2, "x": 2, "y": 2}, P("model", ("x", "y"))),
        ({"data": 3, "model": 2}, P("model")),
        ({"data": 2, "model": 3}, P("data")),
    ],
)
def test_any_mesh(mesh, spec):
    assert layout(mlp(8, 32, 8), torch.ones(2, 8), mesh=mesh)["0.weight"] == spec


def test_a_large_weight_without_a_part_stays_on_all_devices():
    with torch.device("meta"):
        model = nn.Linear(2048, 512)
    specs = layout(model, torch.ones(2, 2048))
    assert specs == {"weight": P(None, ("model", "data")), "bias": P("data")}


def test_a_pure_function_is_lowered_for_absent_devices():
    with torch.device("meta"):
        model = mlp(8, 32, 8)
    mesh = AbstractMesh((2, 2), ("data", "model"))
    apply, params, buffers = to_jax(model, mesh=mesh, sharding="auto")
    traced = jax.jit(apply).trace(params, buffers, jax.ShapeDtypeStruct((2, 8), "float32"))
    assert "num_partitions = 4" in traced.lower(lowering_platforms=("tpu",)).as_text()
