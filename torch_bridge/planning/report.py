"""What `plan` returns."""

import dataclasses

from torch_bridge.planning.chips import GIB


@dataclasses.dataclass(frozen=True)
class Plan:
    """A compiler's account of one chip, in bytes. It is true if the program fits."""

    description: str  # The model, the inputs, the target and the program.
    memory: int
    weights: int
    optimizer: int
    io: int  # The inputs and the results.
    scratch: int
    seconds: float | None  # An estimate.
    left_out: dict[str, int]  # What that estimate lacks.
    refusal: str | None  # The compiler's words. With them, the sizes are lower bounds.
    notes: list[str]
    host_scratch: int = 0  # In the host's memory, for this chip.
    # What sharding="auto" chose, by a pattern of names.
    layout: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def left(self) -> int:
        """The memory that stays free. It is negative by as much as is lacking."""
        return self.memory - self.weights - self.optimizer - self.io - self.scratch

    @property
    def fits(self) -> bool:
        """Whether the compiler took the program, and the chip holds it."""
        return self.refusal is None and self.left >= 0

    def __bool__(self) -> bool:
        return self.fits

    def __str__(self) -> str:
        rows = {
            "weights": self.weights,
            "optimizer's state": self.optimizer,
            "inputs and results": self.io,
            "scratch, at least" if self.refusal else "scratch": self.scratch,
        }
        if self.fits:
            rows["left"], verdict = self.left, "FITS"
        elif self.left < 0:
            bound = "at least " if self.refusal else ""
            verdict = f"DOES NOT FIT, by {bound}{-self.left / GIB:.2f} GiB"
        else:
            verdict = "DOES NOT FIT"
        lines = [self.description, *["layout:"] * bool(self.layout)]
        width = max(map(len, self.layout), default=0)
        lines += [f"  {pattern:{width}}  {choice}" for pattern, choice in self.layout.items()]
        lines.append(f"on one chip, of {self.memory / GIB:.2f} GiB:")
        lines += [f"  {name:20}{size / GIB:9.2f} GiB" for name, size in rows.items()]
        if self.host_scratch:
            lines.append(
                f"on the host, for each chip: {self.host_scratch / GIB:.2f} GiB of scratch"
            )
        lines += [
            verdict,
            f"the compiler refused: {self.refusal}" if self.refusal else self._time(),
        ]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])

    def _time(self) -> str:
        if self.seconds is None:
            return "time: the compiler gives no estimate for this program on this chip"
        text = f"time: {self.seconds * 1e3:,.2f} ms by the compiler's estimate; nothing was run"
        lacking = "; ".join(f"{name} ({count})" for name, count in self.left_out.items())
        return f"{text}\n  that leaves out: {lacking}" if lacking else text
