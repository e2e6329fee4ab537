"""Users' functions in a saved model: the file names them, and the user passes them again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any


def name_of(function: Any) -> str:
    """What a user would call `function`."""
    return str(getattr(function, "__name__", type(function).__name__))


def match(wanted: Mapping[str, str], given: Any) -> dict[str, Any]:
    """Role → function, for the roles and names in `wanted`.

    `given` maps roles or names to functions, or lists the functions, or is the only one.
    """
    if not wanted:
        return {}
    names = list(wanted.values())
    if given is not None and not isinstance(given, Mapping):
        listed = list(given) if isinstance(given, Sequence) and not _is_one(given) else [given]
        given = {name_of(function): function for function in listed}
        if len(listed) == len(wanted) and sorted(given) != sorted(names):
            given = dict(zip(wanted, listed, strict=True))
    given = given or {}
    if len(wanted) == len(given) == 1:
        given = dict(zip(wanted, given.values(), strict=True))
    found = {}
    for role, name in wanted.items():
        found[role] = given.get(role, given.get(name) if names.count(name) == 1 else None)
    if missing := [role for role, function in found.items() if function is None]:
        example = ", ".join(f"{role!r}: {name}" for role, name in wanted.items())
        raise ValueError(
            f"the model holds your own function for {', '.join(missing)}, and a file stores no "
            f"code; pass it again, as in lpem.load(path, functions={{{example}}})"
        )
    for role, function in found.items():
        if not _is_one(function):
            raise TypeError(f"functions gives {function!r} for {role!r}, which is no function")
    return found


def _is_one(function: Any) -> bool:
    from scipy import LowLevelCallable  # which is a tuple

    return callable(function) or isinstance(function, LowLevelCallable)
