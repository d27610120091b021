"""What `verify` found, and how it reads."""

import dataclasses
import linecache

from torch_bridge.diagnosis.divergence import Divergence

_MOST_NAMES = 4


@dataclasses.dataclass(repr=False)
class Report:
    """The outcome of `verify`. It is true if the results agree, and prints as a summary."""

    error: float
    """The largest error in any tensor, as a share of that tensor's largest value."""
    tolerance: float
    difference: str | None
    """The first output, argument or piece of state that differs."""
    divergence: Divergence | None = None
    """The operator to blame, if there is a difference and one operator causes it."""
    missing_operators: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """Operators without a JAX rule, which ran in PyTorch on the host, with their source lines."""
    fallbacks: list[str] = dataclasses.field(default_factory=list)
    """The other slow paths that the call took."""
    ties: list[list[str]] = dataclasses.field(default_factory=list)
    """Groups of names that are one tensor."""
    donated: list[str] = dataclasses.field(default_factory=list)
    """The tensors whose memory the program reuses."""
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether the outputs, the arguments and the state all agree with eager PyTorch's."""
        return self.difference is None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        measured = f"largest relative error {self.error:.1e}, tolerance {self.tolerance:.0e}"
        lines = [f"{'equal to' if self.ok else 'DIFFERENT from'} eager PyTorch ({measured})"]
        if self.difference is not None:
            lines.append(f"  {self.difference}")
        if self.divergence is not None:
            lines += _describe(self.divergence)
        listings = {
            "missing operators": [
                f"{name} at {at[0]}" for name, at in self.missing_operators.items()
            ],
            "fallbacks": self.fallbacks,
            "ties": _shortened([" = ".join(names) for names in self.ties]),
            "donated": _shortened(self.donated),
        }
        for title, entries in listings.items():
            lines += [f"{title}:{'' if entries else ' none'}", *(f"  {entry}" for entry in entries)]
        return "\n".join(lines + [f"note: {note}" for note in self.notes])


def _shortened(names: list[str]) -> list[str]:
    rest = len(names) - _MOST_NAMES
    return names if rest <= 1 else [*names[:_MOST_NAMES], f"and {rest} more"]


def _describe(divergence: Divergence) -> list[str]:
    path, _, number = divergence.source.rpartition(":")
    code = linecache.getline(path, int(number)).strip() if number.isdigit() else ""
    cause = (
        "even on equal inputs"
        if divergence.on_equal_inputs
        else "it is right on equal inputs, and magnifies small differences before it"
    )
    return [
        f"first operator that diverges: {divergence.operator} ({cause})",
        f"  in {f'module {divergence.module}' if divergence.module else 'the top module'}",
        f"  at {divergence.source}{f': {code}' if code else ''}",
        f"  its {divergence.difference}",
    ]
