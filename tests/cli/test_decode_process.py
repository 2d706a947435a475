"""`kbest decode` as a process: pipes, signals, terminals and start-up."""

import gzip
import os
import signal
import subprocess
import sys

import pytest

COMMAND = [sys.executable, "-m", "kbest"]

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")
pytestmark = pytest.mark.usefixtures("decode_directory")


def test_gzip_stdin_preserves_non_utf8_id():
    fasta = gzip.compress(b">caf\xe9\nT\n")
    process = subprocess.run(
        [*COMMAND, "decode", "model.json", "-", "--format", "bed"], input=fasta, capture_output=True
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, b"caf\xe9\t0\t1\ta/1\n", b"")


def test_default_decode_imports_no_slow_modules():
    code = "import sys, kbest.cli; kbest.cli.main('decode model.json in.fa -o out'.split()); print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "kbest.cli.decode" in modules
    assert not modules & {"Bio", "xopen", "tqdm", "matplotlib", "scipy", "kbest.topology", "kbest.profile"}


def start_decode(*options, **streams):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*COMMAND, "decode", "model.json", "-", *options], **pipes | streams)


def write_stdin(process, content):
    process.stdin.write(content)
    process.stdin.flush()


def test_output_streams_before_eof_and_broken_pipe_prints_no_error():
    with start_decode("--format", "bed", "--threads", "1") as process:
        write_stdin(process, b">a\nT\n>b\nT\n")
        assert process.stdout.readline() == b"a\t0\t1\ta/1\n"
        process.stdout.close()
        process.stdin.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU"])
def test_signal_removes_the_temporary_output_file(tmp_path, name):
    before, number = set(tmp_path.iterdir()), getattr(signal, name)
    # A test runner in the background or under nohup ignores some signals, and its children inherit that.
    with start_decode("-o", "out", preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as process:
        write_stdin(process, b">blank\n>b\nT\n")
        assert b"blank is empty" in process.stderr.readline()
        process.send_signal(number)
        assert process.stderr.read() == b""
    assert process.returncode == 128 + number
    assert set(tmp_path.iterdir()) == before


@posix_only
def test_sighup_stays_ignored_under_nohup(tmp_path):
    with start_decode("-o", "out", preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)) as process:
        write_stdin(process, b">blank\n>b\nT\n")
        assert b"blank is empty" in process.stderr.readline()
        process.send_signal(signal.SIGHUP)
        process.communicate()
    assert process.returncode == 0
    assert "\nb\t1\t" in (tmp_path / "out").read_text()


@posix_only
def test_sigint_during_numpy_import_prints_no_traceback(tmp_path):
    (tmp_path / "numpy.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")  # found before the real one
    with start_decode(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        assert process.communicate() == (b"", b"")
    assert process.returncode == 130


@posix_only
@pytest.mark.parametrize(("closed", "status"), [(0, 1), (1, 1), (2, 0)])
def test_closed_stdin_or_stdout_fails_and_closed_stderr_does_not(closed, status):
    with start_decode(preexec_fn=lambda: os.close(closed)) as process:
        output, errors = process.communicate(b">blank\n>a\nT\n")
    assert process.returncode == status
    assert b"Traceback" not in errors and b"warning" not in output


@posix_only
def test_progress_bar_is_written_to_a_terminal():
    import termios

    controller, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with start_decode(stderr=terminal) as process:
        assert b"records" not in process.communicate(b">a\nT\n")[0]
    os.write(terminal, b"end")
    assert b" records" in os.read(controller, 4096)
    os.close(controller)
    os.close(terminal)
