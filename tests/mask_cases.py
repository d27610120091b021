"""Masks as models build them: `mask(q, k, ids)`, for positions and [batch, keys] of rising ids."""

import torch

INF = float("inf")


def _causal(q, k, ids):
    return k <= q + (k.numel() - q.numel())


def _padded(q, k, ids):
    return (ids > 0)[:, None, None, :]


def _packed(q, k, ids):
    return _causal(q, k, ids) & (ids[:, None, -q.numel() :, None] == ids[:, None, None, :])


def _upper(q, k, ids):
    return torch.ones(q.numel() + 3, k.numel() + 2).triu(1)[1:-2, :-2] == 0


def _lowest(q, k, ids):
    seen = _padded(q, k, ids) & _causal(q, k, ids)
    return (1.0 - seen.float()) * torch.finfo(torch.bfloat16).min


def _by_heads(q, k, ids):
    heads = (ids[:, None, None, :] != torch.arange(2)[:, None, None]).flatten(0, 1)
    return (heads | (q == k)).view(len(ids), 2, q.numel(), k.numel())


# Those that splash attention takes.
STRUCTURED = {
    "causal": _causal,
    "window": lambda q, k, ids: _causal(q, k, ids) & (k > q - 40),
    "around": lambda q, k, ids: (q - k).abs() <= 20,
    "triu": _upper,
    "padded": lambda q, k, ids: _padded(q, k, ids).expand(-1, 1, q.numel(), -1),
    "padded_causal": lambda q, k, ids: ~(~_padded(q, k, ids) | ~_causal(q, k, ids)),
    "padded_queries": lambda q, k, ids: (ids[:, None, : q.numel(), None] > 0) & (k >= 0),
    "packed": _packed,
    "chunks": lambda q, k, ids: (q // 48 == k // 48) & _padded(q, k, ids),
    "infinite": lambda q, k, ids: torch.full((q.numel(), k.numel()), -INF).tril(-30),
}
OTHERS = {
    "lowest": _lowest,
    "offset": lambda q, k, ids: k <= q + ids[0, -1],
    "prefix": lambda q, k, ids: (k <= q) | (ids == 1)[:, None, None, :],
    "slopes": lambda q, k, ids: torch.tensor([0.5, 0.125])[:, None, None] * -(k - q).abs(),
    "transposed": lambda q, k, ids: (k.mT >= q.mT * 2).mT,
    "by_heads": _by_heads,
    "nothing": lambda q, k, ids: (k <= q) & torch.zeros((), dtype=torch.bool),
}
MASKS = STRUCTURED | OTHERS


def mask_for(name, query, key, ids):
    return MASKS[name](
        torch.arange(query.shape[-2])[:, None], torch.arange(key.shape[-2])[None], ids
    )


def rising_ids(batch, length):
    """Each row starts with a run of zeros, which may be empty."""
    return (torch.rand(batch, length) < 3 / length).cumsum(1)
