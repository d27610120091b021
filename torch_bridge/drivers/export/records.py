"""What a loaded export returns in the place of objects whose classes it does not have."""

from typing import Any

import jax


class Fields(dict[Any, Any]):
    """A dict whose entries are attributes too, and have positions, as in transformers."""

    unset: tuple[str, ...] = ()  # Attributes that are None and have no entry.

    def __getattr__(self, name: str) -> Any:
        if name in self or name in self.unset:
            return self.get(name)
        raise AttributeError(f"there is no field {name!r}; the fields are {list(self)}")

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) or (type(key) is int and key not in self):
            return tuple(self.values())[key]
        return super().__getitem__(key)


def fields(entries: Any, unset: Any) -> Fields:
    """Fields with these entries."""
    made = Fields(entries)
    made.unset = tuple(unset)
    return made


class Record:
    """An object's attributes, as `record.name` or `record["name"]`."""

    def __init__(self, attributes: Any) -> None:
        vars(self).update(attributes)

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __repr__(self) -> str:
        return f"Record({vars(self)})"


jax.tree_util.register_pytree_with_keys(
    Fields,
    lambda d: ([(jax.tree_util.DictKey(k), v) for k, v in d.items()], (tuple(d), d.unset)),
    lambda names, values: fields(zip(names[0], values), names[1]),
)
jax.tree_util.register_pytree_with_keys(
    Record,
    lambda r: ([(jax.tree_util.GetAttrKey(k), v) for k, v in vars(r).items()], tuple(vars(r))),
    lambda names, values: Record(zip(names, values)),
)
