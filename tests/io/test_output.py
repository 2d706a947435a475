import csv
import gzip
import io
import os
import stat
from compression import zstd
from urllib.parse import unquote

import numpy as np
import pytest

from kbest.io._printer import TemplatePrinter
from kbest.io.escaping import escape_bed_field, escape_gff3_id, escape_gff3_value, escape_tsv_field
from kbest.io.output import open_output

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


def write_output(path, content=b"new", **options):
    with open_output(path, **options) as stream:
        stream.write(content)


def test_output_file_is_created_atomically(tmp_path):
    with open_output(tmp_path / "out") as stream:
        stream.write(b"new")
        assert not (tmp_path / "out").exists()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def test_failure_preserves_the_existing_file_and_removes_the_temporary_file(tmp_path):
    write_output(tmp_path / "out", b"old")
    with pytest.raises(KeyboardInterrupt), open_output(tmp_path / "out") as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_suffix_selects_compression(tmp_path):
    write_output(tmp_path / "out.gz")
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == b"new"


def test_zstd_output_has_a_checksum(tmp_path):
    write_output(tmp_path / "out.zst", b"stored without compression")
    data = (tmp_path / "out.zst").read_bytes()
    assert zstd.decompress(data) == b"stored without compression"
    with pytest.raises(zstd.ZstdError, match="checksum"):
        zstd.decompress(data.replace(b"stored", b"stared"))


def test_error_reports_the_output_path(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        write_output(tmp_path / "missing" / "out")
    assert caught.value.filename == str(tmp_path / "missing" / "out")


@posix_only
def test_symlinks_and_permissions_are_preserved(tmp_path):
    target, link, ordinary = tmp_path / "target", tmp_path / "link", tmp_path / "ordinary"
    write_output(target, b"old")
    ordinary.touch()
    assert target.stat().st_mode == ordinary.stat().st_mode
    target.chmod(0o600)
    link.symlink_to("target")
    write_output(link)
    assert link.is_symlink()
    assert target.read_bytes() == b"new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


@posix_only
def test_symlink_to_an_input_is_rejected(tmp_path):
    write_output(tmp_path / "in", b"old")
    (tmp_path / "link").symlink_to("in")
    with pytest.raises(ValueError, match="also an input"):
        write_output(tmp_path / "link", inputs=["cpg", tmp_path / "in"])
    assert (tmp_path / "in").read_bytes() == b"old"


@posix_only
def test_fifo_is_written_in_place(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with open(os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_output(tmp_path / "fifo")
        assert reader.read() == b"new"
    assert (tmp_path / "fifo").is_fifo()


@posix_only
def test_open_descriptor_is_appended_to(tmp_path):
    with open(tmp_path / "log", "ab", buffering=0) as log:
        log.write(b"old ")
        (tmp_path / "stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        write_output(tmp_path / "stdout")
    assert (tmp_path / "log").read_bytes() == b"old new"


@pytest.mark.parametrize("text", ["a\tb", '"a', "a\r\nb", "50%41", "x;y=z,&", "../é f", "#a", "track", ">a"])
def test_escaped_text_round_trips(text):
    assert list(csv.reader(io.StringIO(f"{escape_tsv_field(text)}\t1"), "excel-tab")) == [[text, "1"]]
    for escape, forbidden in [
        (escape_bed_field, " \t\r\n#"),
        (escape_gff3_id, " \t\r\n#>;"),
        (escape_gff3_value, "\t\r\n;=,&"),
    ]:
        assert unquote(escape(text)) == text
        assert not set(escape(text)) & set(forbidden)
    assert escape_bed_field(text) != "track"


def test_ordinary_ids_need_no_escaping():
    for escape in (escape_tsv_field, escape_bed_field, escape_gff3_id, escape_gff3_value):
        assert escape("sp|P23895|EMRE_ECOLI.1:5-9") == "sp|P23895|EMRE_ECOLI.1:5-9"


def test_template_printer_accepts_arbitrary_bytes_and_checks_bounds():
    printer = TemplatePrinter([b"\x00{id}"], ["score"], segment="{id} {label} {first}-{stop} {score} {value};")
    rows = np.array([[0, 0, 0, 2**40]])
    assert printer.render_paths(b"\x01%s", range(1), [[-0.1]], rows, [7]) == b"\x01%s \x00{id} 1-1099511627776 -0.1 7;"
    for statistics, table, values in [([[]], rows, None), ([[0]], rows, []), ([[0]], np.array([[0, 1, 0, 1]]), None)]:
        with pytest.raises(IndexError):
            printer.render_paths(b"", range(1), statistics, table, values)
