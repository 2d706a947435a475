"""`kbest phobius`: `kbest topology` with the options and the output of Phobius."""

import argparse

from kbest.cli.topology import add_compatibility_arguments, predict_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_compatibility_arguments(parser, "phobius", ignored_flags=("raw",))


def run_command(args: argparse.Namespace) -> int:
    return predict_files(args.files, args)
