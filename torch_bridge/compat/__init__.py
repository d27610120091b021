"""Every private API of torch and JAX that the library uses. A release may drop any of them.

They are named through `private` and `member`, so that a test can say which one has gone.
"""

import operator
import pkgutil
from typing import Any, NoReturn

from torch_bridge.errors import BridgeError

NAMES: list[str] = []
MEMBERS: list[str] = []


def private(name: str, optional: bool = False) -> Any:
    """What "module:attribute" names. If it is gone, only the feature that needs it fails."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise BridgeError(
            f"this needs {name}, which the installed release lacks. Upgrade torch-bridge, or go "
            "back to an earlier release of that package"
        )

    NAMES.extend([] if optional else [name])
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return type("Dropped", (), {"__new__": refuse})


def member(name: str) -> Any:
    """The function that reads "Kind.attribute" from an object of that kind."""
    MEMBERS.append(name)
    return operator.attrgetter(name.partition(".")[2])
