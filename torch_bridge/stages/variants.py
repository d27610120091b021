"""Finds the traced form that serves a call, or has one made, and says why."""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import torch

from torch_bridge.capture.trace import Trace
from torch_bridge.errors import Untraceable
from torch_bridge.ir.expressions import holds, show
from torch_bridge.ir.graph import expect
from torch_bridge.stages.call import Call
from torch_bridge.stages.history import History
from torch_bridge.stages.key import Key, difference
from torch_bridge.stages.overlap import OverlapCheck
from torch_bridge.stages.varying.symbols import Varying
from torch_bridge.state.watch import Geometry
from torch_bridge.xla import passing
from torch_bridge.xla.heap import trimmed_afterwards
from torch_bridge.xla.memory import is_host_low
from torch_bridge.xla.stats import log
from torch_bridge.xla.status import Condition, WrongGuess

MOST_KEYS = 256
_FEWEST_KEYS = 8  # That stay when memory is low.
_MOST_SHAPES = 2**14  # Whose variants are counted.
_MOST_REGIONS = 16  # Into which branches on sizes may cut one bucket.
_QUIET_TRACES = 8


class Variant:
    """One trace of a call. Each driver has a subclass, which adds its programs."""

    limited = True  # Whether max_variants applies.
    pads = True  # Whether one of them can serve several sizes and numbers.
    warns = True  # Whether many traces are worth a warning.
    has_other_way = False  # Whether the driver can do without. Then a refusal is remembered.
    lets_pass = False  # Whether other threads' calls may go on while one is traced and compiled.

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.strays = Geometry(trace.strays)
        self.overlap = OverlapCheck(trace) if trace.writes else None
        self.guards: list[Condition] = []  # Those of the program that last ran.

    @classmethod
    def serve(cls, call: Call, use: Callable[[Self], Any]) -> Any:
        """`Variants.run`, on the variants of this kind that the call's module keeps."""
        kept = call.core.variants
        return (kept.get(cls) or kept.setdefault(cls, Variants(cls))).run(call, use)

    def allows(self, call: Call) -> bool:
        """Whether it is valid for the call's symbols."""
        return self.trace.sizes is None or self.trace.sizes.allows(call.point)

    def fits(self, call: Call) -> bool:
        """Whether it can serve a call with its key, as far as is known before running it."""
        retyped = self.trace.retyped
        if not self.allows(call):
            return False
        return self.strays.unchanged() and (not retyped or all(n in call.loose for n in retyped))

    def is_ruled_out_by(self, miss: WrongGuess) -> bool:
        """Whether another variant's failed run shows that this one would fail too."""
        *passed, failed = miss.guards
        if len(self.guards) <= len(passed) or not isinstance(failed.expected, int):
            return False
        *mine, last = self.guards[: len(miss.guards)]
        same_path = all(
            isinstance(a.expected, int) and (a.where, a.expected) == (b.where, b.expected)
            for a, b in zip(mine, passed)
        )
        exact = abs(miss.observed) < 2**53 and isinstance(last.expected, int)
        return same_path and exact and last.where == failed.where and last.expected != miss.observed


V = TypeVar("V", bound=Variant)


@dataclasses.dataclass
class _Family:
    """The variants of one key, last used first. They differ in the values that they guard."""

    variants: list[Any] = dataclasses.field(default_factory=list)
    refusal: tuple[type[Untraceable], str] | None = None
    needs_layouts: bool = False
    # The symbols that padding does not serve. Calls that fit no variant go on without them.
    exact: set[str] = dataclasses.field(default_factory=set)


class Variants(Generic[V]):
    """All the variants of one driver. `kind(call, *more)` traces a new one."""

    def __init__(self, kind: type[V], *more: Any) -> None:
        self._kind: Any = kind
        self._more, self._history = more, History()
        self._families: collections.OrderedDict[Key, _Family] = collections.OrderedDict()
        # By shapes and digest, the most variants that a key has had. Eviction leaves this.
        self._counts: dict[Any, dict[int, int]] = {}
        self._last_key: dict[Any, Key] = {}
        self._latest: _Family | None = None

    def run(self, call: Call, use: Callable[[V], Any]) -> Any:
        """`use(variant)`, for the first variant with which that does not raise `WrongGuess`."""
        key, varying = call.key, call.varying
        family = self._families.get(key)
        if family is not None:
            varying = Varying()
        elif self._may_vary(call):
            varying = self._history.varying(call)
        while varying.point:
            call.key = varying.key(key, call.arguments, call.scan)
            call.varying, call.point = varying, varying.point
            family = self._family(call, self._families.get(call.key))
            if not family.exact or any(variant.allows(call) for variant in family.variants):
                try:
                    return self._serve(call, family, use)
                except Untraceable as error:
                    log.info("the program is exact in %s: %s", ", ".join(varying.point), error)
                    family.variants, family.refusal = [], None
                    family.exact.update(varying.point)
            varying, family = varying.without(family.exact), None
        call.key, call.varying, call.point = key, varying, {}
        return self._serve(call, self._family(call, family or self._families.get(key)), use)

    def _serve(self, call: Call, family: _Family, use: Callable[[V], Any]) -> Any:
        if family.refusal is not None:
            raise family.refusal[0](family.refusal[1])
        misses: list[WrongGuess] = []
        for variant in (known := list(family.variants)):
            if variant.fits(call) and not (misses and any(map(variant.is_ruled_out_by, misses))):
                try:
                    return self._attempt(call, family, variant, use)
                except WrongGuess as miss:
                    misses.append(miss)
        call.misses = _too_narrow(call, family) if misses and self._may_vary(call) else 0
        with self._letting_pass(call, call.core.runner.has_run), passing.in_line():
            is_served = family.variants and family.variants[0] not in known
            variant = None if is_served and call.scan.is_current() else self._add(call, family)
        if variant is None:  # Another thread has traced such a call meanwhile.
            return self._serve(call, family, use)
        if family.needs_layouts and _layouts(call):
            if call.varying.axes:
                raise Untraceable("the result depends on the strides of an argument")
            return self._serve(call, self._family(call, family), use)
        try:
            with trimmed_afterwards():
                return self._attempt(call, family, variant, use)
        except WrongGuess as miss:
            raise Untraceable(
                f"a value at {miss.guards[-1].where} is not reproducible: it differs between "
                "PyTorch and XLA, or between the parts of a batch, or an operator on the host "
                "raised. Use torch.where or torch.cond there"
            ) from None

    def _letting_pass(self, call: Call, may: bool) -> contextlib.AbstractContextManager[None]:
        lock = call.core.lock if may and self._kind.lets_pass else None
        return passing.permitted(lock, lambda: call.scan.surroundings.unchanged())

    def _may_vary(self, call: Call) -> bool:
        return self._kind.pads and call.finds_symbols and call.core.options.buckets is not False

    def _family(self, call: Call, family: _Family | None) -> _Family:
        """That of the call's key, which is made if it is not given."""
        if family is None:
            # The steps of a part were chosen by its arguments' true strides.
            needs_layouts = call.core.is_part and call.key.layouts is None
            family = self._families[call.key] = _Family(needs_layouts=needs_layouts)
            self._evict(call, MOST_KEYS)
        elif family is not self._latest:  # Hashing and comparing a key takes microseconds.
            self._families.move_to_end(call.key)
        self._latest = family
        if family.needs_layouts and (layouts := _layouts(call)):
            if call.varying.axes:  # Strides are those of one size.
                return _Family(exact=set(call.varying.tops))
            call.key = call.key._replace(layouts=layouts)
            return self._family(call, self._families.get(call.key))
        return family

    def _evict(self, call: Call, keep: int) -> None:
        while len(self._families) > keep:
            self._families.popitem(last=False)
            call.core.store.bound.clear()

    def _attempt(self, call: Call, family: _Family, variant: V, use: Callable[[V], Any]) -> Any:
        call.follow(variant.trace)
        if variant.overlap is not None:
            variant.overlap(call)
        try:
            # What a call does to Python's objects depends on the calls before it.
            with self._letting_pass(call, not variant.trace.effects):
                result = use(variant)
        except WrongGuess as miss:
            call.core.stats.guard_failures += 1
            log.info("%s", miss)
            raise
        except Untraceable as error:
            family.refusal = (type(error), str(error)) if variant.has_other_way else None
            raise
        if family.variants and family.variants[0] is not variant:
            family.variants.sort(key=lambda other: other is not variant)
        return result

    def _add(self, call: Call, family: _Family) -> V:
        stats, most = call.core.stats, call.core.options.max_variants
        if len(self._families) > _FEWEST_KEYS and is_host_low():  # Graphs take memory too.
            self._evict(call, max(len(self._families) // 2, _FEWEST_KEYS))
        reason = self._reason(call, family)
        # Each shape deserves its program. Other changes may go on for ever, so they are counted.
        counts = self._counts_for(call)
        rivals = sum(variant.allows(call) for variant in family.variants)
        is_new = rivals >= counts.get(_digest(call.key), 0)
        is_too_many = is_new and self._kind.limited and sum(counts.values()) >= most
        if not is_new and (rivals or not family.variants):
            reason = "the program of such a call had been evicted"
        try:
            if is_too_many:
                raise Untraceable(
                    f"calls with these shapes have needed max_variants={most} programs; this time "
                    f"{reason}. Pass a number that changes often as a 0-d tensor, keep changing "
                    "state in buffers, and return tensors rather than calling .item()"
                )
            if reason:
                many = stats.traces >= _QUIET_TRACES and stats.traces.bit_count() == 1
                loud = many and self._kind.warns
                log.log(logging.WARNING if loud else logging.INFO, "recompiling: %s", reason)
            else:
                log.debug("compiling: this is the first call of its kind")
            variant = self._kind(call, *self._more)
        except Untraceable as error:
            if self._kind.has_other_way:
                if is_new and not is_too_many:
                    counts[_digest(call.key)] = rivals + 1
                family.refusal = type(error), str(error)
            raise
        if is_new:
            counts[_digest(call.key)] = rivals + 1
        if call.varying.point and not rivals:
            _note_exact(family, variant, call.varying)
        if lines := dict.fromkeys(variant.trace.guesses):
            stats.specializations += 1
            log.info("specialised to the values read at %s", ", ".join(lines))
        if call.key.layouts is None:
            family.needs_layouts |= _depends_on_layouts(variant.trace, call.given)
        family.variants.insert(0, variant)
        return variant

    def _counts_for(self, call: Call) -> dict[int, int]:
        if len(self._counts) > _MOST_SHAPES:
            del self._counts[next(iter(self._counts))]
        return self._counts.setdefault((call.key.method, call.arguments.specs, call.key.modes), {})

    def _reason(self, call: Call, family: _Family) -> str:
        key = call.key
        previous, self._last_key[key.method] = self._last_key.get(key.method), key
        if not family.variants:
            return difference(previous, key) if previous else ""
        if not any(variant.allows(call) for variant in family.variants):
            guards = family.variants[0].trace.sizes.guards
            failed = next(guard for guard in guards if not holds(guard, call.point))
            return f"the last program needs {show(failed)}"
        lines = family.variants[0].trace.guesses
        return f"the value read at {lines[0]} changed" if lines else "a tensor changed its form"


def _note_exact(family: _Family, variant: Variant, varying: Varying) -> None:
    """Once may be a branch on one special size. Twice, and each value will need its own program."""
    assert variant.trace.sizes is not None
    for earlier in family.variants:
        family.exact |= earlier.trace.sizes.exact & variant.trace.sizes.exact & varying.point.keys()
    if len(family.variants) >= _MOST_REGIONS:
        family.exact.update(varying.point)


def _too_narrow(call: Call, family: _Family) -> int:
    """How many variants have failed on a size or a number. A truth value needs no symbol."""

    def reads_numbers(node: Any) -> bool:
        is_truth = node.target is expect and node.args[1].dtype == torch.bool
        return "guess" in node.meta and not is_truth

    rivals = (variant for variant in family.variants if variant.allows(call))
    return sum(any(map(reads_numbers, variant.trace.graph.nodes)) for variant in rivals)


def _digest(key: Key) -> int:
    """It stands for a key without keeping its objects alive."""
    return hash((*key._replace(state=None), key.state.tokens))  # type: ignore[arg-type]


def _layouts(call: Call) -> Any:
    """The strides of the arguments, or None if all are as capture takes them to be."""
    layouts = [
        (number, tensor.stride(), tensor.storage_offset() > 0)
        for number, tensor in enumerate(call.arguments.tensors)
        if isinstance(tensor, torch.Tensor)
        and (not tensor.is_contiguous() or tensor.storage_offset())
    ]
    return tuple(layouts) or None


def _depends_on_layouts(trace: Trace, given: int) -> bool:
    """`contiguous` and `reshape` copy or not by the strides, which shows only through aliasing."""
    viewed = (result.view_of_input for result in trace.results if result.view_of_input is not None)
    sources = [*viewed, *(write.source for write in trace.writes)]
    return trace.reads_storage or any(source < given for source in sources)
