"""The `lightning-fp8` command."""

import argparse
import sys

from lightning_fp8 import doctor
from lightning_fp8.accelerate.launch import launch


def main(words: list[str] | None = None) -> int:
    words = sys.argv[1:] if words is None else words
    if words[:1] == ["launch"]:  # which has Accelerate's parser
        launch(words[1:])
        return 0
    parser = argparse.ArgumentParser("lightning-fp8", description="fp8 training on Triton kernels.")
    commands = parser.add_subparsers(required=True, dest="command")
    commands.add_parser("launch", help="run an Accelerate or transformers.Trainer script in fp8")
    checks = commands.add_parser("doctor", help="check the kernels on this machine")
    checks.add_argument("--device", help="such as cuda:1; by default the current GPU")
    return doctor.run(parser.parse_args(words).device)


if __name__ == "__main__":
    sys.exit(main())
