"""Each form of paged attention against plain attention in PyTorch."""

import pytest
import torch
from helpers import same
from other_targets import absent_tpu, running_as, wrapped

from torch_bridge.ops.paged import paged_attention

PAGE, HEADS, FEATURES = 16, 2, 16


def sequences(extents, height, group, window, dtype=torch.float32):
    """The operator's tensors, and each sequence's whole keys and values. The rest is NaN."""
    width = -(-(window + height - 1) // PAGE) if window else 6
    table = (torch.randperm(len(extents) * width) + 1).view(-1, width).int()
    stored = torch.full((2, table.numel() + 1, PAGE, HEADS * FEATURES), torch.nan, dtype=dtype)
    new = torch.full((2, len(extents), height, HEADS, FEATURES), torch.nan, dtype=dtype)
    wholes = [torch.randn(2, sum(extent), HEADS, FEATURES).to(dtype) for extent in extents]
    for row, ((first, count), whole) in enumerate(zip(extents, wholes)):
        for at in range(first):
            stored[:, table[row, at // PAGE % width], at % PAGE] = whole[:, at].flatten(1)
        new[:, row, :count] = whole[:, first:]
    query = torch.randn(len(extents) * height, HEADS * group, FEATURES).to(dtype)
    tiles = [table, *torch.tensor(extents, dtype=torch.int32).T.contiguous()]
    return (query, *new.flatten(1, 2), *stored, tiles), wholes


def plain(query, whole, sinks, cap, window):
    key, value = whole.float().repeat_interleave(query.shape[1] // HEADS, 2).transpose(1, 2)
    scores = query.float().transpose(0, 1) @ key.mT * 0.3
    scores = scores if cap is None else (scores / cap).tanh() * cap
    columns = torch.arange(key.shape[1])
    behind = columns[-len(query) :, None] - columns
    scores = scores.masked_fill((behind < 0) | (behind >= (window or 999)), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], 2)
    return (scores.softmax(2)[..., : len(columns)] @ value).transpose(0, 1).to(query.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize(
    ("extents", "height", "group", "cap", "window", "dtype"),
    [
        ([(0, 1), (15, 1), (0, 0), (16, 1), (70, 1)], 1, 3, None, None, torch.float32),
        ([(0, 32), (37, 5), (0, 0), (60, 32)], 32, 4, 2.0, 21, torch.float32),
        ([(90, 1), (3, 1)], 1, 1, None, 16, torch.bfloat16),
    ],
    ids=["decoding", "prompts", "narrow"],
)
def test_it_reads_only_a_sequences_own_tokens(target, extents, height, group, cap, window, dtype):
    tensors, wholes = sequences(extents, height, group, window, dtype)
    sinks = torch.randn(HEADS * group) if cap else None
    with running_as(target):
        fast = wrapped(lambda *args: paged_attention(*args, 0.3, cap, window), strict=True)
    got = fast(*tensors, sinks)[0].unflatten(0, (-1, height))
    queries = tensors[0].unflatten(0, (-1, height))
    tolerance = {"atol": 2e-2, "rtol": 2e-2} if dtype == torch.bfloat16 else {}
    for row, ((_, count), whole) in enumerate(zip(extents, wholes)):
        if count:
            want = plain(queries[row, :count], whole, sinks, cap, window)
            same(got[row, :count], want, **tolerance)


@pytest.mark.parametrize(("height", "devices"), [(1, 1), (32, 2)])
def test_it_is_a_kernel_on_a_tpu(height, devices):
    tensors, _ = sequences([(5, 1), (40, 1)], height, 2, 24, torch.bfloat16)
    fast = wrapped(lambda *x: paged_attention(*x, None, 0.3, 5.0, 24), mesh=absent_tpu(devices))
    assert "tpu_custom_call" in fast.lower(*tensors).as_text()
