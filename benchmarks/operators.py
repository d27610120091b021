"""Kinds of layer against eager PyTorch, with our own CPU kernels and with XLA's alone.

    python -m benchmarks.operators [WORD ...] [--gradients] [--rounds N]

Each case is a stack of four equal layers with SiLU, so that it has its neighbours' layout. A word
picks the cases that have it in their names.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import torch_bridge as tb
from benchmarks.timing import interleaved

Case = tuple[str, Callable[[], nn.Module], tuple[int, ...]]


def _convolution(shape: tuple[int, ...], size: int, stride: int = 1, **options: int) -> Case:
    """One with a stride is followed by the transposed one that restores the size."""
    rank, channels = len(shape) - 2, shape[1]
    words = [f"conv{rank}d", f"c{channels}", f"k{size}", f"s{stride}"]
    words += [f"{name[0]}{value}" for name, value in options.items()]
    given = channels, channels, size, stride, options.get("dilation", 1) * (size - 1) // 2

    def layer() -> nn.Module:
        kinds = ["Conv", "ConvTranspose"][: 1 + (stride > 1)]
        return nn.Sequential(*(getattr(nn, f"{x}{rank}d")(*given, **options) for x in kinds))

    return " ".join(words), layer, shape


def cases() -> Iterator[Case]:
    """Kernel sizes, strides, groups, dilations and ranks, and then products."""
    image, sound = (2, 96, 40, 40), (1, 128, 2000)
    yield from (_convolution(image, size) for size in (1, 3, 5))
    yield from (_convolution(image, size, 2) for size in (2, 3))
    yield from (_convolution(image, 3, groups=groups) for groups in (3, 24, 96))
    yield _convolution(image, 7, groups=96)
    yield _convolution(image, 3, 2, groups=96)
    yield _convolution(image, 3, dilation=4)
    yield _convolution((1, 12, 160, 160), 3)
    yield _convolution((1, 500, 7, 7), 3)
    yield from (_convolution(sound, size) for size in (3, 11))
    yield _convolution(sound, 8, 4)
    yield _convolution(sound, 3, dilation=8)
    yield _convolution(sound, 31, groups=128)
    yield _convolution((1, 32, 16, 24, 24), 3)
    for rows in (1, 5, 24, 300):
        yield f"linear rows{rows}", functools.partial(nn.Linear, 1000, 1000), (rows, 1000)


def _step(model: Any, x: torch.Tensor, gradients: bool) -> list[torch.Tensor]:
    with torch.set_grad_enabled(gradients):
        y = model(x)
    return (
        list(torch.autograd.grad(y.square().sum(), list(model.parameters()))) if gradients else [y]
    )


def main() -> None:
    """Measure and report."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{'':28}{'eager, ms':>10}{'ours':>8}{'XLA alone':>11}")
    for name, layer, shape in cases():
        if not set(options.words) <= set(name.split()):
            continue
        torch.manual_seed(0)
        model = nn.Sequential(*(part for _ in range(4) for part in (layer(), nn.SiLU())))
        models = model, tb.JittableModule(model), tb.JittableModule(model, kernels="xla")
        x = torch.randn(shape)
        calls = [functools.partial(_step, one, x, options.gradients) for one in models]
        for got, want in zip(calls[1](), calls[0]()):
            torch.testing.assert_close(got, want, rtol=0, atol=2e-4 * float(want.abs().max()))
        eager, ours, plain = interleaved(dict(zip("abc", calls)), options.rounds, 3).values()
        print(f"{name:28}{eager * 1e3:10.2f}{eager / ours:7.2f}x{eager / plain:10.2f}x", flush=True)


if __name__ == "__main__":
    main()
