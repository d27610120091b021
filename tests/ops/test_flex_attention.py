"""flex_attention is one program, and a long one takes linear memory.

Eager PyTorch compiles each call with dynamo, and has no gradients on the CPU. So the slow tests
compare with it, and the others with `dense`.
"""

import copy
import math
import random
from unittest import mock

import jax
import pytest
import torch
import transformers
from every_driver import DRIVERS, Export, Tiny
from helpers import Lambda, same
from kernel_cases import attention_of, final_graphs, graph_of, squares
from torch import nn
from torch._higher_order_ops import scan
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from with_gradients import compiled, matches

from torch_bridge import BridgeError
from torch_bridge.ops.branching import fold
from torch_bridge.passes.attention import fuse_attention
from torch_bridge.targets import TARGETS

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
Q, K = 40, 36


def dense(q, k, v, score_mod, mask_mod):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    places = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *places).masked_fill(~mask_mod(*places), -math.inf)
    return torch.ops.aten._safe_softmax(scores, -1) @ v


def flexible(q, k, v, score_mod, mask_mod, **options):
    blocks = create_block_mask(mask_mod, *q.shape[:3], k.shape[2], "cpu", BLOCK_SIZE=16)
    return flex_attention(q, k, v, score_mod, blocks, enable_gqa=True, **options)


# Those that the fused kernels take, and those that they do not.
SCORES = [
    "s",
    "5 * torch.tanh(s / 5)",
    "s - self.slope[h] * (i - j).abs()",
    "s * self.slope[h] + ids[b, j]",
    "torch.where(ids[b, i] == ids[b, j], s, -9.0)",
    "torch.where(i >= j + h, s + 1, -math.inf)",
]
OTHER_SCORES = [
    "s + self.table[h, (i - j).clamp(-3, 3) + 3]",
    "s + self.table[h, 0] * j",
    "torch.where(i > j, s, s * 2)",
    "s.sigmoid() * s.detach()",
]
MASKS = [
    "i >= j",
    "j >= 0",
    "(ids[b, i] == ids[b, j]) & (i >= j)",
    "(i - j).abs() <= 3 + h",
    "(j < ids[b, 9] + h) | (i // 4 == j // 4)",
    "(ids[0][i] > 1) & (b + h != j)",
]
OTHER_MASKS = ["(i - j) % 3 == 0", "i * j < 99"]


def attention(score, mask, how=flexible, **options):
    def forward(self, q, k, v, ids):
        names = {"self": self, "ids": ids, "torch": torch, "math": math}
        mods = eval(f"lambda s, b, h, i, j: {score}, lambda b, h, i, j: {mask}", names)
        return how(q, k, v, *mods, **options)

    table = nn.Parameter(torch.arange(28.0).view(4, 7).sin() / 9)
    return Lambda(forward, slope=torch.tensor([0.1, 0.4, 0.2, 0.3]), table=table)


def inputs(queries=Q, keys=K, batch=2):
    ids = (torch.rand(batch, max(queries, keys)) < 0.2).cumsum(1)
    return torch.randn(batch, 4, queries, 8), *torch.randn(2, batch, 2, keys, 8), ids


def check(score, mask, fast=None, given=None):
    fast = fast or compiled(attention(score, mask))
    plain = attention(score, mask, dense)
    plain.table = fast.get_parameter("table")
    return matches(plain, *(given or inputs()), fast=fast, tolerance=1e-4)


def check_long(score, mask):
    with (
        mock.patch("torch_bridge.capture.flex.LONG", 0),
        mock.patch("torch_bridge.capture.flex._MOST_ROWS", 16),
        attention_of("cpu") as used,
        final_graphs() as graphs,
    ):
        check(score, mask)
    assert not [node for graph in graphs for node in squares(graph, Q, K)], (score, mask)
    loops = any(node.target is fold for graph in graphs for node in graph.nodes)
    assert loops == (score in OTHER_SCORES or mask in OTHER_MASKS), (score, mask)
    assert used or loops


@pytest.mark.slow
def test_a_mask_from_this_calls_ids():
    fast = check(SCORES[2], MASKS[2])
    check(SCORES[2], MASKS[2], fast)
    assert fast.stats.traces == 1


def test_the_pass_finds_each_formula_that_capture_foresees():
    rng = random.Random(0)
    for score in [*rng.sample(SCORES, 3), OTHER_SCORES[0]]:
        with mock.patch("torch_bridge.capture.flex.LONG", 0), attention_of("cpu"):
            graph = graph_of(attention(score, rng.choice(MASKS)), *inputs())
            graph = fuse_attention(graph, (), TARGETS["cpu"])
        assert not squares(graph, Q, K), score
        assert any(node.target is fold for node in graph.nodes) == (score in OTHER_SCORES)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "score, mask",
    [*zip(SCORES, MASKS[::-1]), *zip(OTHER_SCORES, MASKS[2:]), *zip(SCORES, OTHER_MASKS)],
)
def test_every_function_has_no_square(score, mask):
    check_long(score, mask)


@pytest.mark.slow
@pytest.mark.parametrize("score", [SCORES[0], OTHER_SCORES[0]])
def test_the_memory_is_linear(score):
    given, fast = inputs(16384, 16384, 1), compiled(attention(score, MASKS[2]))
    with torch.no_grad():
        memory = fast.lower(*given).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**27  # The scores would take 4 GiB.


@pytest.mark.sweep
@pytest.mark.parametrize("long", [0, 2**20])
def test_against_torchs_own(long):
    model = attention(OTHER_SCORES[0], MASKS[5], scale=0.7, return_aux=AuxRequest(lse=True))
    with (
        mock.patch("torch_bridge.capture.flex.LONG", long),
        mock.patch.object(flex, "_validate_device", lambda *_: None),
    ):
        matches(model, *inputs(), tolerance=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("score", SCORES[:2])
def test_autocast_and_the_layout_of_the_result(score):
    model, given = attention(score, MASKS[0]), inputs()

    def forward(self, q, *others):
        return self.model(q.transpose(1, 2), *others).transpose(1, 2).view(2, Q, -1)

    outer, given = Lambda(forward, model=model), (given[0].transpose(1, 2).contiguous(), *given[1:])
    with torch.no_grad(), torch.autocast("cpu"):
        same(compiled(outer)(*given), outer(*given), atol=2e-2, rtol=2e-2)


@pytest.mark.sweep
@pytest.mark.parametrize("score", SCORES[:2])
def test_bfloat16_reaches_splash(score):
    q, k, v, ids = inputs(128, 128)
    given = q.bfloat16(), k.bfloat16(), v.bfloat16(), ids
    with torch.no_grad(), attention_of("tpu") as used:
        got = compiled(attention(score, MASKS[2]))(*given)
        same(got, attention(score, MASKS[2])(*given), atol=3e-2, rtol=3e-2)
    assert set(used) == {"splash"}


@pytest.mark.sweep
def test_the_gradients_in_bfloat16():
    *arrays, ids = inputs()
    narrow = [x.bfloat16().requires_grad_() for x in arrays]
    wide = [x.detach().float().requires_grad_() for x in narrow]
    with attention_of("cuda") as used:
        got = compiled(attention(SCORES[1], MASKS[2]))(*narrow, ids)
        got = torch.autograd.grad(got.float().square().sum(), narrow)
    want = attention(SCORES[1], MASKS[2], dense)(*wide, ids).square().sum()
    same([x.float() for x in got], list(torch.autograd.grad(want, wide)), atol=0.1, rtol=0.05)
    assert set(used) == {"triton"}


def documents(ids):
    return create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, Q, Q, "cpu", 8)


@pytest.mark.parametrize("kept", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_block_mask_from_outside(kept):
    attend = torch.compile(flex_attention)
    model = Lambda(lambda self, x, blocks: attend(x, x, x, block_mask=blocks or self.blocks))
    fast, x = compiled(model), torch.randn(2, 2, Q, 8)
    for cut in (8, 21):
        ids = (torch.arange(Q) < cut).long()
        model.blocks = documents(ids) if kept else None
        got = fast(x, None if kept else documents(ids))
        same(got, dense(x, x, x, lambda s, *_: s, lambda b, h, i, j, ids=ids: ids[i] == ids[j]))
    assert fast.stats.compiles == 1


def diagonal(mask_mod=None):
    counts = torch.ones(1, 1, 5, dtype=torch.int32)
    lists = torch.arange(5, dtype=torch.int32).view(1, 1, 5, 1).repeat(1, 1, 1, 5)
    return BlockMask.from_kv_blocks(counts, lists, BLOCK_SIZE=8, mask_mod=mask_mod)


@pytest.mark.slow
def test_lists_of_blocks_count_only_under_torch_compile():
    def causal(b, h, i, j):
        return i >= j

    def run(attend, blocks):
        return compiled(lambda x: attend(x, x, x, block_mask=blocks()))(x)

    def want(mask_mod):
        return dense(x, x, x, lambda s, *_: s, mask_mod)

    x, fused, given = torch.randn(1, 2, Q, 8), torch.compile(flex_attention), diagonal(causal)
    same(run(flex_attention, lambda: given), want(causal))
    within = want(lambda b, h, i, j: (i // 8 == j // 8) & (i >= j))
    same(run(fused, lambda: diagonal(causal)), within)
    with pytest.raises(BridgeError, match="BlockMask"):
        run(fused, lambda: given)


@pytest.mark.sweep
@pytest.mark.parametrize("score", [SCORES[0], SCORES[2], OTHER_SCORES[0]])
def test_padded_sizes(score):
    axes = {0: "batch", 2: "time"}
    buckets = dict.fromkeys("qkv", axes) | {"ids": {0: "batch", 1: "time"}}
    inner = attention(score, MASKS[2])

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.inner = inner.table, inner

        def forward(self, q, k, v, ids):
            return self.inner(q, k, v, ids)

    fast = compiled(Model(), buckets=buckets | {"batch": [4], "time": [48]})
    with mock.patch("torch_bridge.capture.flex.LONG", 0), attention_of("cpu") as used:
        for length, batch in [(37, 3), (20, 2)]:
            check(score, MASKS[2], fast, inputs(length, length, batch))
    assert fast.stats.traces == 1 and (used or score in OTHER_SCORES)


@pytest.mark.slow
def test_a_score_function_that_only_seems_to_do_nothing():
    def forward(x, flag, how=flexible):
        return how(x, x, x, lambda s, *_: s * 2 if flag else s, lambda b, h, i, j: i >= j)

    fast, x = compiled(forward, strict=False), torch.randn(1, 1, 8, 8)
    for flag in torch.tensor([False, True]):
        same(fast(x, flag), forward(x, flag, dense))


@pytest.mark.sweep
@pytest.mark.parametrize("on_mesh", [False, True])
@pytest.mark.parametrize("driver", DRIVERS)
def test_every_driver(driver, on_mesh, tmp_path):
    if on_mesh and driver is Export:
        pytest.skip("an export is for one device")

    def attending(how):
        def extra(model, ids, logits):
            x = logits.unflatten(-1, (4, 4))  # Within each token, so that a cache has no part.
            y = how(x, x, x, lambda s, b, h, i, j: s.tanh(), lambda b, h, i, j: i >= j)
            return how(y, x, x, lambda s, b, h, i, j: s.sin(), lambda b, h, i, j: i != j).flatten(2)

        return extra

    model, ids = Tiny(attending(flexible)), torch.arange(16).view(4, 4) % 7
    plain = copy.deepcopy(model)
    plain.extra = attending(dense)
    options = {"mesh": jax.make_mesh((2,), ("data",))} if on_mesh else {}
    with mock.patch("torch_bridge.capture.flex.LONG", 0), attention_of("cpu"):
        run = driver(model, tmp_path / "export", strict=True, **options)
        for _ in range(2):
            same(run(ids), run.eager(plain, ids))


@pytest.mark.slow
def test_an_index_out_of_range():
    with pytest.raises(IndexError, match="index 3"):
        compiled(attention("s + ids[h, j]", MASKS[0]))(*inputs())


@pytest.mark.sweep
def test_inside_a_scan_over_layers():
    def model(how, loop):
        def forward(x, weights):
            def layer(x, w):
                y = how(x @ w, x, x, lambda s, b, h, i, j: s.tanh(), lambda b, h, i, j: i >= j)
                return y.contiguous(), y.sum()

            return loop(layer, x, weights)[0]

        return forward

    def unrolled(layer, x, weights):
        return layer(layer(x, weights[0])[0], weights[1])

    given = torch.randn(1, 2, Q, 8), torch.randn(2, 8, 8)
    matches(model(dense, unrolled), *given, fast=compiled(model(flexible, scan)), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Gemma2", pytest.param("Llama", marks=pytest.mark.sweep)])
def test_transformers(kind):
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=2, head_dim=8,
        num_attention_heads=4, num_key_value_heads=2, sliding_window=5, pad_token_id=0,
    )  # fmt: skip
    build = transformers.AutoModelForCausalLM.from_config
    plain = build(config, attn_implementation="eager")
    model = build(type(config)(**config.to_dict()), attn_implementation="flex_attention")
    model.load_state_dict(plain.state_dict())
    ids, mask = torch.randint(32, (2, 12)), torch.ones(2, 12, dtype=torch.long)
    mask[0, 9:] = 0
    fast = compiled(model)
    for each in (plain, fast):
        each(ids, attention_mask=mask, labels=ids, use_cache=False).loss.backward()
    same([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    want, got = (x.eval().generate(ids[1:], max_new_tokens=4) for x in (plain, fast))
    assert torch.equal(got, want)
