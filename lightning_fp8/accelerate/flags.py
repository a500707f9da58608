"""The flags of `lightning-fp8 launch`: Accelerate's, and one for each key of our section."""

import argparse
from typing import Any

import yaml
from accelerate.commands.launch import launch_command_parser

from lightning_fp8.accelerate.config_file import Loader
from lightning_fp8.accelerate.settings import DEFAULTS, SECTION
from lightning_fp8.nn.choices import suggestion

_SWITCH_WORDS = ("true", "false", "yes", "no", "on", "off", "full", "selective")


def build_parser() -> argparse.ArgumentParser:
    parser = launch_command_parser()
    parser.prog, parser.usage = "lightning-fp8 launch", "%(prog)s [flags] script [its arguments]"
    parser.formatter_class = argparse.HelpFormatter  # Accelerate's hides groups it does not know
    parser.description = "`accelerate launch`, with fp8."
    group = parser.add_argument_group(SECTION, f"Each overrides that key of `{SECTION}:`.")
    for key, default in DEFAULTS.items():
        shown = "globs, with commas between" if key == "skip" else f"{default} by default"
        group.add_argument(f"--{key}", dest=f"{SECTION}.{key}", metavar="VALUE", help=shown)
    return parser


def parse(parser: argparse.ArgumentParser, words: list[str]) -> tuple[Any, dict[str, Any]]:
    """Accelerate's arguments, and the keys that flags set."""
    # A bare switch must not take the script for its value.
    spelt_out = [
        f"{word}=true" if _is_bare_switch(word, following) else word
        for word, following in zip(words, [*words[1:], ""], strict=False)
    ]
    args, unknown = parser.parse_known_args(spelt_out)
    if unknown:
        flag = unknown[0].partition("=")[0]
        raise ValueError(f"Unknown flag {flag}.{suggestion(flag, parser._option_string_actions)}")
    args.training_script_args = words[len(words) - len(args.training_script_args) :]
    own = [w.partition("=")[0] for w in words[: len(words) - len(args.training_script_args)]]
    if own.count("--skip") > 1:
        raise ValueError("A second --skip would replace the first. Put commas between the globs.")
    given = {key: vars(args).pop(f"{SECTION}.{key}") for key in DEFAULTS}
    return args, {key: _value(key, text) for key, text in given.items() if text is not None}


def _is_bare_switch(word: str, following: str) -> bool:
    is_switch = word.startswith("--") and isinstance(DEFAULTS.get(word[2:].replace("-", "_")), bool)
    return is_switch and not (following.lower() in _SWITCH_WORDS or following.startswith("{"))


def _value(key: str, text: str) -> Any:
    if key == "skip":
        return [glob.strip() for glob in text.split(",") if glob.strip()]
    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"Cannot read --{key} {text!r} as YAML: {error}") from None
