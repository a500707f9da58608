"""Checks an option against the values that it can take."""

import difflib
from collections.abc import Collection


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(
            f"Unknown {name} {value!r}. Choose from {', '.join(map(repr, choices))}."
            + suggestion(value, choices)
        )


def suggestion(value: object, choices: Collection[object]) -> str:
    words = {choice.lower(): choice for choice in choices if isinstance(choice, str)}
    nearest = difflib.get_close_matches(str(value).lower(), words, n=1, cutoff=0.4)
    return f" Did you mean {words[nearest[0]]!r}?" if nearest else ""


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}.")
