"""The JAX side of one tensor, and which of the two sides is the newer."""

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch

from torch_bridge.compat import torch_private
from torch_bridge.errors import BridgeError, BridgeWarning
from torch_bridge.state import exposure, watch
from torch_bridge.state.convert import CPU, at_hand, to_torch
from torch_bridge.state.placement import Placement

_serials = itertools.count()
# By storage, the slots that have been ahead of a tensor in it.
_neighbours: weakref.WeakKeyDictionary[Any, weakref.WeakSet["Slot"]] = weakref.WeakKeyDictionary()


def torch_version(tensor: torch.Tensor) -> int:
    """The counter of in-place writes, which inference tensors lack."""
    return 0 if tensor.is_inference() else torch_private.version(tensor)


class _Stale:
    """A tensor as it was when its value moved on. Tells a later edit from a mere reader."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.version, self._sum = torch_version(tensor), watch.checksum(tensor)
        self._storage = weakref.ref(tensor.untyped_storage())
        self._layout = tensor.device, tensor.stride()

    def was_edited(self, tensor: torch.Tensor) -> bool:
        """False also after a write through `.data` of the very bytes that were there."""
        converted = self._layout != (tensor.device, tensor.stride())
        assigned = self._storage() is not tensor.untyped_storage() and not converted
        counted = self.version != torch_version(tensor)
        return assigned or counted or self._sum != watch.checksum(tensor)


class Folded:
    """An array that was computed from some slots. Programs hold it, and any slot can end it."""

    def __init__(self, array: jax.Array) -> None:
        self.array: jax.Array | None = array


class Slot:
    """Converts lazily, and again only after a change. Its methods expect x64 to be on.

    `ahead` says that the array is newer than the tensor, and `is_away` that the tensor is resident
    and has no values at all. It then fetches them by itself, and needs no watching.
    """

    def __init__(self, tensor: torch.Tensor, placement: Placement, changed: Callable[[], None]):
        self.owner: Callable[[], torch.Tensor | None] = lambda: tensor
        self._placement, self._changed = placement, changed
        self.serial = next(_serials)
        self.name: str | None = None
        self.ahead = self.is_away = False
        self.uploads = 0  # How often the tensor has been copied.
        self.on_advance: Callable[[Slot], None] | None = None
        self.derived: weakref.WeakValueDictionary[Any, Folded] = weakref.WeakValueDictionary()
        self._array: Any = None
        self._lent: Callable[[], Any] = lambda: None  # The array, while only the user holds it.
        self._shared: tuple[Any, Any] | None = None
        self._stamp: Any = None
        self._stale: _Stale | None = None

    @property
    def tensor(self) -> torch.Tensor:
        """The module's own tensor."""
        tensor = self.owner()
        assert tensor is not None
        return tensor

    def hold(self, tensor: torch.Tensor, strongly: bool) -> None:
        """Keep the slot's own tensor alive, or stop doing so."""
        if self.owner() is tensor:
            self.owner = (lambda: tensor) if strongly else weakref.ref(tensor)
            if not strongly:
                self._drop_derived()

    @property
    def is_watched(self) -> bool:
        """Whether something here goes stale if the tensor is written to."""
        return self._stamp is not None

    @property
    def sharding(self) -> Any:
        """Where the array belongs."""
        return self._placement.state_sharding(self.name, tuple(self.tensor.shape))

    def refresh(self) -> None:
        """Drop whatever a write to the tensor has made stale, and watch it from now on."""
        tensor = self.tensor
        if self.is_away:
            if self._array.is_deleted():
                at_hand(tensor)  # It says so.
            return
        stamp = watch.stamp(tensor)
        if self._array is not None and self._array.is_deleted():
            self._recover()
        if stamp == self._stamp:
            return
        if self._stale is not None:
            if stamp[1:3] == self._stamp[1:3] and not self._stale.was_edited(tensor):
                in_place, self._stamp = stamp[3:] == self._stamp[3:], stamp
                if in_place and tensor.nbytes == tensor.untyped_storage().nbytes():
                    warnings.warn(
                        "a tensor of the original module was saved, exported, or given its own "
                        "values through .data while the wrapper held newer ones, which are kept. "
                        "Call write_back() before reading the original or putting old values back",
                        BridgeWarning,
                        stacklevel=2,
                    )
                return
            warnings.warn(
                "the original module was changed while the wrapper held newer values; the change "
                "replaces them. Call write_back() before changing it to build on them",
                BridgeWarning,
                stacklevel=2,
            )
        if self._stamp is not None:
            self._set(None, ahead=False)
        self._stamp = stamp

    def _recover(self) -> None:
        was_ahead = self.ahead
        self._set(None, ahead=False)
        if was_ahead:
            raise BridgeError(
                f"the array of {self.name or 'a tensor'} was deleted, by a donation outside the "
                "wrapper or a failed call. It is now back at the original module's value"
            )

    def _set(self, array: Any, ahead: bool) -> None:
        self._array, self._lent, self.ahead = array, lambda: None, ahead
        self._stale = self._stale if ahead else None
        self._drop_derived()
        self._changed()

    def _drop_derived(self) -> None:
        if self.derived:
            for folded in list(self.derived.values()):
                folded.array = None
            self.derived.clear()

    def owned(self) -> jax.Array:
        """The current value, in an array that shares no memory with the tensor."""
        self.refresh()
        if self._array is None and (lent := self._lent()) is not None and not lent.is_deleted():
            self._array = lent
        if self._array is None:
            if self.tensor.is_meta:
                raise BridgeError(
                    f"{self.name or 'a tensor'} is on the meta device and has no values. "
                    "Load them with load_safetensors(), or build the model on a real device"
                )
            self._array = self._placement.own(self.tensor, self.sharding)
            self.uploads += 1
            watch.mark_again(self.tensor)
        return self._array

    def lend(self) -> jax.Array:
        """`owned()`, but not kept here if programs read the value in another form."""
        array = self.owned()
        if not self.ahead and self.derived:
            self._array, self._lent = None, weakref.ref(array)
        return array

    def readable(self) -> jax.Array:
        """The current value for a program that will not donate it: in place, if that can be."""
        tensor = self.tensor
        if self._array is not None and self._placement.shares_memory:
            self.refresh()
        if self._array is not None or not self._placement.shares_memory or tensor.is_meta:
            return self.owned()
        watch.adopt_mapped_file(tensor)
        place = watch.address(tensor), tensor.shape, tensor.stride(), tensor.dtype
        if self._shared is None or self._shared[0] != place:
            if self.is_watched:
                self.refresh()
            self._shared = place, self._placement.share(tensor)
            if self._shared[1] is not None:
                exposure.lend(tensor, self._shared[1])
            if self.is_watched:
                watch.mark_again(tensor)
        return self.owned() if self._shared[1] is None else self._shared[1]

    def is_shared(self, array: jax.Array) -> bool:
        """Whether an array from `readable` is the tensor's own memory."""
        return self._shared is not None and self._shared[1] is array

    @property
    def is_private(self) -> bool:
        """For a tensor that is read in place: whether a copy would follow it just as well."""
        return watch.is_private(self.tensor, own_views=1)

    def value(self) -> torch.Tensor:
        """The current value as a tensor, to be read at once and not kept."""
        if self.ahead:
            self.refresh()
        if not self.ahead:
            return at_hand(self.tensor).detach()
        return to_torch(self._array, CPU if self.tensor.is_meta else self.tensor.device)

    def remember(self, key: Any, value: Folded) -> None:
        """Note something that was computed from `value()`, in place of a copy of the value."""
        if not self.is_away:
            watch.mark_again(self.tensor)
        self.derived[key] = value
        if self._array is not None:
            self.lend()

    def rebind(self, array: jax.Array) -> None:
        """The same value has moved to another array, as it does through a donating call."""
        self._array = array
        self._changed()

    def move(self) -> None:
        """Bring the array to where it now belongs. One that was handed out stays as it is."""
        self._lent = lambda: None
        if self._array is None:
            return
        # Other processes may have no array to move along, unless it is the only value.
        if self._placement.spans_processes and not self.ahead:
            self._set(None, ahead=False)
        else:
            self.rebind(self._placement.move(self._array, self.sharding))

    def advance(self, array: jax.Array) -> None:
        """The value is now this array's. The tensor stays behind until `write_back`."""
        if self.is_away:
            torch.autograd.graph.increment_version(self.tensor)
        elif not self.ahead:
            tensor = self.tensor
            if not tensor.is_inference():  # So that a pending backward pass sees the change.
                with self._own_write():
                    torch.autograd.graph.increment_version(tensor)
            self._stale, self._stamp = _Stale(tensor), watch.stamp(tensor)
            _neighbours.setdefault(tensor.untyped_storage(), weakref.WeakSet()).add(self)
        self._set(array, ahead=True)
        if self.on_advance is not None and not self.is_away:
            self.on_advance(self)

    def stop_sharing(self) -> None:
        """Let go of the tensor's own memory."""
        if self._shared is not None:
            self._shared = None
            self._changed()

    def leave(self) -> None:
        """The tensor is about to lose its values."""
        array = self.owned()
        self.is_away, self._stamp, self._stale = True, None, None
        self._set(array, ahead=True)

    @property
    def held(self) -> Any:
        """The array of a tensor that is away, even if it has been deleted."""
        return self._array

    def replace(self, array: jax.Array) -> None:
        """`advance` for a tensor that is away, after writes that torch has counted already."""
        self._set(array, ahead=True)

    def arrive(self, array: Any) -> None:
        """The tensor has its values again: this array's, or else none that are worth keeping."""
        self.is_away = False
        self.settle(array)

    @contextlib.contextmanager
    def _own_write(self) -> Iterator[None]:
        """Views of one buffer may share their counter, and our write to one edits no other."""
        quiet = [
            (slot._stale, tensor)
            for slot in _neighbours.get(self.tensor.untyped_storage(), ())
            if slot._stale and (tensor := slot.owner()) is not None
            if torch_version(tensor) == slot._stale.version
        ]
        yield
        for stale, tensor in quiet:
            stale.version = torch_version(tensor)

    def settle(self, array: jax.Array) -> None:
        """The tensor has just been given this array's value."""
        self._set(array, ahead=False)
        self._stamp = watch.stamp(self.tensor)

    def release(self) -> jax.Array:
        """Give the array up, to the slot of a tensor that replaces this one."""
        array = self._array
        self._set(None, ahead=False)
        return array

    def write_back(self) -> None:
        """Bring the tensor up to date."""
        at_hand(self.tensor)
        if self.ahead:
            self.refresh()
        if self.ahead:
            with self._own_write():
                self.tensor.detach().copy_(to_torch(self._array, self.tensor.device))
            self.settle(self._array)
