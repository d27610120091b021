"""Where an axis of a quantised weight is in the tensors that it is made of.

It is a guess. A wrong one costs an exchange between devices, and changes no result.
"""

from collections.abc import Sequence


def axis_in_part(axis: int, whole: Sequence[int], part: Sequence[int]) -> int | None:
    """Steps and scales have the weight's axes, one of its lengths, or all its entries in a row."""
    if len(part) == len(whole):
        return axis
    if whole[axis] in part:
        return list(part).index(whole[axis])
    return 0 if len(part) == 1 and part[0] > max(whole) else None
