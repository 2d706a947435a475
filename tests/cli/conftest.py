import pytest
from decode_example import MODEL, SEQUENCES, write_fasta

from kbest.cli import main


@pytest.fixture
def decode_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    MODEL.save("model.json")
    write_fasta(SEQUENCES)


@pytest.fixture
def run_decode(capsys):
    def run_decode(*options, model="model.json", fasta="in.fa", status=0):
        try:
            actual = main(["decode", model, fasta, *options])
        except SystemExit as error:
            actual = error.code
        captured = capsys.readouterr()
        assert actual == status, captured.err
        return captured

    return run_decode
