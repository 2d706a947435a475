"""Prints the requirements of kbest and of the named extras, without kbest itself: requirements.py EXTRA..."""

import re
import sys
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]


def expand_extras(extras):
    for extra in extras:
        for requirement in PROJECT["optional-dependencies"][extra]:
            if nested := re.fullmatch(r"kbest\[(.*)\]", requirement):
                yield from expand_extras(nested[1].split(","))
            else:
                yield requirement


if __name__ == "__main__":
    print(*sorted({*PROJECT["dependencies"], *expand_extras(sys.argv[1:])}), sep="\n")
