"""mypy accepts correct uses of the public interface, and reports typos."""

import re

import pytest

HEADER = """import kbest
hmm = kbest.HMM([[1.0]], [[1.0]])
score: float = hmm.fit([[0]], max_iterations=5).model.decode([0], 2, distinct="labelling")[0].score
kbest.load("model.json").decode([0])
"""
TYPOS = [
    "kbest.HMN",
    'hmm.decode([0], distinct="labeling")',
    "hmm.fit([[0]], max_iter=5)",
    'kbest.load("model.json").decod()',
]


def test_mypy_reports_each_typo_and_nothing_else(tmp_path):
    mypy_api = pytest.importorskip("mypy.api", reason="needs the extra lint")
    program = tmp_path / "program.py"
    program.write_text(HEADER + "\n".join(TYPOS))
    report, _, _ = mypy_api.run([str(program), "--follow-imports=silent"])
    first_typo_line = HEADER.count("\n") + 1
    error_lines = {int(line) for line in re.findall(r"program\.py:(\d+): error", report)}
    assert error_lines == set(range(first_typo_line, first_typo_line + len(TYPOS))), report
