"""Each entry checks its options when they are given, and says what it takes."""

import numpy as np
import optax
import pytest
import torch
from helpers import agree, mlp, pair, same
from torch import nn

import torch_bridge as tb
from torch_bridge import BridgeError, JittableModule
from torch_bridge.backend import compile_graph

X = torch.ones(3, 4)


def jit(**arguments):
    return {"extra_jit_args": arguments}


@pytest.mark.parametrize("entry", [JittableModule, tb.to_jax])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stict": True}, "Is strict meant.*max_variants"),
        ({"strict": "false"}, "neither True nor False"),
        ({"checks": "off"}, "neither True nor False"),
        ({"write_back": -1}, "neither True nor False"),
        ({"dedup_parameters": ["weight"]}, "neither True nor False"),
        ({"max_variants": -1}, "positive integer"),
        ({"max_variants": "4"}, "positive integer"),
        ({"kernels": ["xla"]}, "'auto', 'xla', 'pallas'"),
        ({"precision": np.arange(2)}, "'bfloat16', 'int8'"),
        ({"cache_dir": True}, "a str or a Path"),
        ({"cache_dir": "a\0b"}, "a str or a Path"),
        ({"dump_passes": 1}, "a str or a Path"),
        ({"dump_passes": __file__}, "needs a folder"),
        ({"skip_passes": "simplify,hoist"}, "The passes are simplify"),
        ({"device": 0}, "default devices are"),
        ({"mesh": "data"}, "jax.make_mesh"),
        ({"extra_jit_args": "donate_argnums"}, "dict with keys among.*donate_argnums"),
        ({"extra_jit_args": {0: 1, "donate": 1}}, "It takes.*donate_argnums"),
        (jit(donate_argnums=-1), "positions"),
        (jit(donate_argnames=[2]), "names of arguments"),
        (jit(static_argnums="x"), "positions"),
        (jit(static_argnames=2), "names of arguments"),
        (jit(inline="no"), "neither True nor False"),
        (jit(compiler_options="--xla_dump_to=x"), "dict of XLA's options"),
        (jit(compiler_options={"xla_no_such_flag": 1}), "names of its flags"),
        (jit(compiler_options={"xla_cpu_enable_fast_math": [1]}), "names of its flags"),
        ({"buckets": "auto"}, "Name the axes"),
        ({"buckets": True}, '"auto" or a mapping'),
        ({"buckets": np.array([1, 8])}, '"auto" or a mapping'),
        ({"buckets": {"batch": "1,8"}}, "list of sizes"),
        ({"buckets": {"batch": [-1, 8]}}, "positive integers"),
        ({"buckets": {0: {0: "batch"}}}, "name arguments and axes"),
        ({"buckets": {"inptu": {0: "batch"}}}, r"It takes \['input'\]"),
    ],
    ids=str,
)
def test_a_wrapper_refuses(entry, options, message):
    with pytest.raises(BridgeError, match=message):
        entry(nn.Linear(4, 2), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"strict": None, "checks": 0, "write_back": np.True_, "dedup_parameters": 1},
        {"cache_dir": "", "skip_passes": "simplify"},
        jit(static_argnums=np.int64(-1), static_argnames="mask", donate_argnums=[], inline=None),
        jit(compiler_options=[("xla_cpu_enable_fast_math", False)]),
    ],
    ids=str,
)
def test_loose_forms_are_taken(options):
    agree(*pair(mlp(), **options), X)


def test_buckets_may_name_an_argument_of_another_method():
    class Coder(nn.Linear):
        def encode(self, rows):
            return self(rows).relu()

    model = Coder(4, 2)
    fast = JittableModule(model, buckets={"rows": {0: "batch"}})
    same(fast.jittable_call("encode", X), model.encode(X))


@pytest.mark.parametrize("entry", [JittableModule, tb.extract_jax])
def test_an_unknown_keyword_is_a_type_error_too(entry):
    with pytest.raises(TypeError, match=r"It takes .*dedup_parameters"):
        entry(mlp(), colour=1)


def test_a_method_is_compiled_by_its_name():
    with pytest.raises(BridgeError, match="has no method"):
        JittableModule(model := mlp()).make_jitted(model.forward)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulation": 2}, "Is accumulate meant.*remat, compute_dtype, seed, donate"),
        ({"accumulate": -2}, "positive integer"),
        ({"donate": "no"}, "neither True nor False"),
        ({"seed": 2**64}, r"to 2\*\*64"),
        ({"seed": "1"}, "integer"),
        ({"compute_dtype": "float16"}, "bfloat16"),
        ({"remat": 2}, "classes or name patterns"),
    ],
    ids=str,
)
def test_a_train_step_refuses(options, message):
    with pytest.raises(BridgeError, match=message):
        JittableModule(mlp()).train_step(lambda m, x: m(x).sum(), optax.sgd(0.1), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"platform": "cpu"}, "Is platforms meant"),
        ({"platforms": "cpu,tpu"}, "'cpu', 'cuda', .*'tpu'"),
        ({"dynamic_shapes": "batch"}, r"keys among \['input'\]"),
        ({"dynamic_shapes": ({0: -1},)}, "torch.export.Dim"),
        ({"kwargs": ["input"]}, "as a dict"),
    ],
    ids=str,
)
def test_an_export_refuses_and_writes_nothing(options, message, tmp_path):
    with pytest.raises(BridgeError, match=message):
        JittableModule(nn.Linear(4, 2)).export(tmp_path / "export", (X,), **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"devices": "cpu"}, "It takes device, cache_dir"), ({"cache_dir": 1}, "a str or a Path")],
)
def test_loading_refuses(options, message, tmp_path):
    with pytest.raises(BridgeError, match=message):
        tb.load(tmp_path, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("strict", "dict with keys among.*strict"),
        ({1: 1, "mesh": 1}, "It takes.*strict"),
        ({"strict": "no"}, "neither True nor False"),
    ],
    ids=str,
)
def test_the_backend_refuses(options, message):
    with pytest.raises(BridgeError, match=message):
        compile_graph(torch.fx.symbolic_trace(nn.ReLU()), [X], options=options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": 8}, "Is tokens meant"),
        ({"batch": -8}, "positive integer"),
        ({"train": "no"}, "neither True nor False"),
        ({"train": True, "remat": 2}, "classes or name patterns"),
        ({"dtype": "int8"}, "bfloat16"),
        ({"sharding": "model"}, "'data', 'fsdp', 'auto'"),
    ],
    ids=str,
)
def test_a_plan_refuses(options, message):
    with pytest.raises(BridgeError, match=message):
        tb.plan(mlp(), "h100", **options)
