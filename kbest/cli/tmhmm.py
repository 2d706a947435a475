"""`kbest tmhmm`: `kbest topology` with the options and the output of TMHMM 2.0."""

import argparse

from kbest.cli.topology import add_compatibility_arguments, predict_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_compatibility_arguments(
        parser,
        "tmhmm",
        ignored_flags=("plot", "noplot", "nohtml", "d", "v1"),
        ignored_paths=("workdir", "wwwdir", "serverhome", "basedir", "bindir", "scrdir", "libdir"),
    )


def run_command(args: argparse.Namespace) -> int:
    return predict_files(args.files, args)
