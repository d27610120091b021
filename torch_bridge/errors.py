"""The errors and the warning that the library raises."""


class BridgeError(RuntimeError):
    """Base of every error that torch_bridge raises."""


class BridgeIndexError(BridgeError, IndexError):
    """An index or a class out of range: an IndexError, as it is in eager PyTorch."""


class BridgeTypeError(BridgeError, TypeError):
    """An unknown keyword: a TypeError, as it is for any function."""


class BridgeWarning(UserWarning):
    """The result is right, but part of the work took a slow path."""


class Untraceable(BridgeError):
    """The call does something that no program can repeat. Eager PyTorch can still run it."""


class Unbreakable(Untraceable):
    """Nor would it help to compile the call in parts."""


def missing_extra(feature: str, package: str, extra: str) -> BridgeError:
    """The error for a feature whose optional dependency is not installed."""
    return BridgeError(
        f"{feature} needs {package}. Install it with: pip install 'torch-bridge[{extra}]'"
    )
