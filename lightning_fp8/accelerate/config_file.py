"""Reads an Accelerate config file."""

import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from lightning_fp8.accelerate.settings import SECTION


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is there twice. Keep one")
        mapping[key] = value
    return mapping


class Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        _without_repeats([(str(key.value), None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


# PyYAML alone takes 1e-2 for a string.
Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+e-\d+$"), "0123456789")


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    data = Path(path).read_bytes()  # both parsers tell the encoding from the first bytes
    try:
        if Path(path).suffix == ".json":
            config = json.loads(data, object_pairs_hook=_without_repeats)
        else:
            config = yaml.load(data, Loader)
    except (ValueError, yaml.YAMLError) as error:
        hint = " Put a glob that starts with * in quotes." if "alias" in str(error) else ""
        raise ValueError(f"Cannot read {path}: {error}.{hint}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold keys with their values, such as `recipe: rowwise`.")
    return config


def section_of(config: dict[str, Any]) -> dict[str, Any]:
    section = config.get(SECTION)
    if not isinstance(section, dict | None):
        raise TypeError(
            f"{SECTION} takes keys with their values, such as `recipe: rowwise`, not {section!r}."
        )
    return section or {}
