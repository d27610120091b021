"""All the slots of one wrapped module, and its parameters and buffers under their names."""

import logging
import sys
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch_bridge.compat import torch_private
from torch_bridge.errors import BridgeError
from torch_bridge.ir.dtypes import exact_dtype
from torch_bridge.signature.subclasses import taken_apart, with_parts
from torch_bridge.signature.surroundings import memory_of
from torch_bridge.state import exposure
from torch_bridge.state.convert import CPU, copy_into, copy_to_torch
from torch_bridge.state.placement import Placement
from torch_bridge.state.slot import Slot

PARAMS, BUFFERS = "params", "buffers"
log = logging.getLogger("torch_bridge")


def gathered(slot: Slot) -> torch.Tensor:
    """A copy on the host."""
    array = slot.owned()
    if not array.is_fully_addressable:
        return copy_to_torch(array)
    return copy_into(torch.empty(array.shape, dtype=slot.tensor.dtype, device=CPU), array)


class Store:
    """One state for all the programs of a module. `bound` holds argument lists while they last."""

    def __init__(self, model: torch.nn.Module, placement: Placement, dedup: bool) -> None:
        self.model, self.placement, self.dedup = model, placement, dedup
        self.bound: dict[Any, Any] = {}
        # For resident tensors: runs the operators that wait, and makes the tensors plain again.
        self.catch_up: Callable[[], None] = lambda: None
        self.release: Callable[[], None] = lambda: None
        self.on_advance: Callable[[Slot], None] | None = None  # Told when a tensor falls behind.
        # The module's tensors are held by id: `swap_tensors` refuses one with a weak reference.
        self._held: dict[int, tuple[torch.Tensor, Slot]] = {}
        self._loose = WeakIdKeyDictionary()
        self._handed_out: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}

    def slot(self, tensor: torch.Tensor) -> Slot:
        """The slot of a tensor. It lasts as long as the tensor does."""
        if id(tensor) in self._held:
            return self._held[id(tensor)][1]
        slot = self._loose.get(tensor)
        if slot is None:
            slot = self._loose[tensor] = Slot(tensor, self.placement, self.bound.clear)
            slot.on_advance = self.on_advance
            slot.hold(tensor, strongly=False)
        return slot

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """The first name of a parameter or a buffer, as of the last `tensors`.

        A subclass goes by that of its first part.
        """
        if type(tensor) is not torch.Tensor and id(tensor) not in self._held:
            tensor = next(taken_apart([("", tensor)]), ("", tensor))[1]
        return self._held[id(tensor)][1].name if id(tensor) in self._held else None

    def _entries(self) -> list[tuple[torch.Tensor, Slot]]:
        return [*self._held.values(), *self._loose.items()]

    def tensors(self, kind: str) -> dict[str, torch.Tensor]:
        """Every name of a parameter or of a buffer, with the first tensor that has its memory."""
        first: dict[Any, tuple[torch.Tensor, Slot]] = {}
        held: dict[int, tuple[torch.Tensor, Slot]] = {}
        found: dict[str, dict[str, torch.Tensor]] = {PARAMS: {}, BUFFERS: {}}
        listings = self.model.named_parameters, self.model.named_buffers
        for named, listing in zip(found.values(), listings):
            for name, tensor in taken_apart(listing(remove_duplicate=False)):
                dense = tensor.layout is torch.strided and not torch.nn.parameter.is_lazy(tensor)
                key = memory_of(tensor) if dense and tensor.numel() else id(tensor)
                if key not in first:
                    first[key] = tensor, self.slot(tensor)
                    first[key][1].name = name
                    exposure.expect([tensor] if dense else ())
                named[name], slot = first[key]
                held[id(tensor)] = tensor, slot
        for number in held.keys() - self._held.keys():
            tensor, slot = held[number]
            self._loose.pop(tensor, None)
            slot.hold(tensor, strongly=True)
        for number in self._held.keys() - held.keys():
            tensor, slot = self._held[number]
            self._loose[tensor] = slot
            slot.hold(tensor, strongly=False)
        self._held = held
        return found[kind]

    def untie(self) -> None:
        """Forget the ties that no longer hold, before `tensors` finds those that do."""
        for tensor, slot in self._entries():
            owner = slot.owner()
            if owner is not tensor and (owner is None or memory_of(owner) != memory_of(tensor)):
                self._held.pop(id(tensor), None)
                self._loose.pop(tensor, None)

    def slots(self, kind: str, once: bool = False) -> dict[str, Slot]:
        """The entries of `params` or `buffers`: a tied tensor once, if dedup is on or `once`."""
        self.untie()
        named = {name: self.slot(tensor) for name, tensor in self.tensors(kind).items()}
        if not (self.dedup or once):
            return named
        first = {id(slot): name for name, slot in reversed(named.items())}
        return {name: slot for name, slot in named.items() if first[id(slot)] == name}

    def ties(self) -> list[list[str]]:
        """The groups of names that are one tensor."""
        groups: dict[int, list[str]] = {}
        for kind in (PARAMS, BUFFERS):
            for name, tensor in self.tensors(kind).items():
                groups.setdefault(id(tensor), []).append(name)
        return [names for names in groups.values() if len(names) > 1]

    def hand_out(self, kind: str, mapping: type[dict[str, Any]]) -> dict[str, Any]:
        """The arrays by name. An entry that the user then replaces takes effect on the next use."""
        self.take_edits()
        arrays = mapping({name: slot.lend() for name, slot in self.slots(kind).items()})
        self._handed_out[kind] = arrays, dict(arrays)
        return arrays

    @property
    def has_handed_out(self) -> bool:
        """Whether a user holds a dict of arrays that `take_edits` has to look at."""
        return bool(self._handed_out)

    @property
    def has_edits(self) -> bool:
        """Whether `take_edits` would assign anything."""
        dicts = self._handed_out.values()
        return any(seen.get(name) is not x for arrays, seen in dicts for name, x in arrays.items())

    def take_edits(self) -> None:
        """Adopt what was done to resident tensors, and to the dicts last handed out."""
        self.catch_up()
        for kind in list(self._handed_out):
            arrays, seen = self._handed_out[kind]
            edits = {name: array for name, array in arrays.items() if seen.get(name) is not array}
            seen.update(edits)
            if sys.getrefcount(arrays) <= 3:  # Nobody else has it, so it cannot change again.
                del self._handed_out[kind]
            if edits:
                self.assign(kind, edits)

    def assign(self, kind: str, arrays: Mapping[str, Any]) -> None:
        """Replace values by name: all of them, or none if one does not fit."""
        tensors = self.tensors(kind)
        for name, array in arrays.items():
            if name not in tensors:
                raise BridgeError(f"the module has no entry {name!r} in its {kind}")
            wanted = tuple(tensors[name].shape), exact_dtype(tensors[name].dtype)
            if isinstance(array, jax.core.Tracer) or not hasattr(array, "shape"):
                raise BridgeError(f"{kind}[{name!r}] takes a concrete array, not {type(array)}")
            dtype = exact_dtype(array.dtype) if isinstance(array, torch.Tensor) else array.dtype
            narrow = (dtype, wanted[1]) == ("int32", "int64")  # As JAX's 32-bit mode returns it.
            if tuple(array.shape) != wanted[0] or not (narrow or dtype == wanted[1]):
                raise BridgeError(
                    f"{kind}[{name!r}] needs the shape {wanted[0]} and the dtype {wanted[1]}, "
                    f"not {tuple(array.shape)} and {dtype}"
                )
        for name, array in arrays.items():
            slot = self.slot(tensors[name])
            array = self.placement.own(array, slot.sharding)
            slot.advance(array.astype(exact_dtype(slot.tensor.dtype)))

    def refuse_double_donation(self, donated: Container[int]) -> None:
        """Without dedup, raise if one of these tensors, given by their ids, has two entries."""
        if self.dedup:
            return
        tensors = self.tensors(BUFFERS) | self.tensors(PARAMS)
        for first, second, *_ in self.ties():
            if id(tensors[first]) in donated:
                raise BridgeError(
                    f"{first!r} and {second!r} are one array, which this call would donate twice. "
                    "Pass dedup_parameters=True, to store it once"
                )

    def ahead(self) -> list[Slot]:
        """The slots whose tensors are out of date, in an order that all processes agree on."""
        slots = {slot for _, slot in self._entries() if slot.ahead and not slot.is_away}
        slots = {slot for slot in slots if slot.owner() is not None}
        return sorted(slots, key=lambda slot: (slot.name or "", slot.serial))

    def update_entries(self, entries: dict[str, Any]) -> None:
        """In a state dict of the original, replace stale values by copies of the newer ones."""
        self.take_edits()
        newer = {memory_of(slot.tensor): slot for slot in self.ahead()}
        copies: dict[Any, torch.Tensor] = {}

        def current(_: str, tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout is not torch.strided or (memory := memory_of(tensor)) not in newer:
                return tensor
            if memory not in copies:
                slot = newer[memory]
                copies[memory] = (
                    gathered(slot) if tensor.is_meta else slot.value().to(tensor.device, copy=True)
                )
            return copies[memory]

        for name, tensor in entries.items() if newer else ():
            if isinstance(tensor, torch.Tensor):
                entries[name] = with_parts(name, tensor, current)

    def write_back(self) -> None:
        """Bring the original module up to date."""
        self.take_edits()
        if sizes := [slot.tensor.nbytes for slot in self.ahead() if slot.tensor.is_meta]:
            if sum(sizes) > 1e9:
                log.warning("gathering %.1f GB of weights on the host", sum(sizes) / 1e9)
            self._materialize()
        self.write_back_in_place()

    def write_back_in_place(self) -> None:
        """`write_back`, without the meta tensors, for which the host may have no room."""
        for slot in self.ahead():
            if not slot.tensor.is_meta:
                slot.write_back()

    def _materialize(self) -> None:
        """A meta tensor cannot take values, so a new one takes all of its places in the module."""
        made: dict[Slot, torch.Tensor] = {}

        def with_values(_: str, old: torch.Tensor) -> torch.Tensor:
            if not old.is_meta:
                return old
            slot = self.slot(old)
            if slot.ahead:
                new = gathered(slot)
                if isinstance(old, torch.nn.Parameter):
                    new = torch.nn.Parameter(new, old.requires_grad)
                vars(new).update(vars(old))
                made[slot] = new
                self.slot(new).name = slot.name
                self.slot(new).settle(slot.release())
            return made.get(slot, old)

        for module in self.model.modules():
            places: Any
            for places in (torch_private.parameters_of(module), torch_private.buffers_of(module)):
                for name, old in places.items():
                    if old is not None and old.is_meta:
                        places[name] = with_parts(name, old, with_values)
