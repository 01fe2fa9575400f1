"""Whatever goes wrong, the message names the cause, and the exit status is never success."""

import os
import sys
import venv

import pytest
from probe.support import GATED, JSON, PROBE, SETUP, line_of, probe, run, write


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian.py"], "no such file: trian.py; did you mean `train.py`?"),
        (["python", "train.py"], "name the script itself"),
        (["torchrun", "train.py"], "-m gradlint probe"),
        (["."], "is a folder"),
        (["pipe"], "not a regular file"),
        (["train.sh"], "is a shell script"),
        (["-m", "train.py"], "-m takes the name of a module"),
        (["--input", "2x3", "train.py"], "FILE.py:NAME"),
        (["--python", "nowhere", "train.py"], "neither a Python interpreter nor a virtual environment"),
        (["--device", "tpu", "train.py"], "not one of auto"),
        (["--steps", "0", "train.py"], "--steps"),
        (["--timeout", "nan", "train.py"], "not a positive number"),
        (["--select", "GRD999", "train.py"], "GRD999"),
    ],
)
def test_bad_usage_runs_nothing(tmp_path, arguments, message):
    write(tmp_path / "train.py", "open('ran', 'w')")
    write(tmp_path / "train.sh", "python train.py")
    os.mkfifo(tmp_path / "pipe")
    done = run([*PROBE, *arguments], tmp_path)
    assert (done.status, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("script", "helper", "place"),
    [
        (b"x = 1\ndef f(:\n", b"", ("train.py", 2)),
        (b"import helper\n", b"\n\nprint 'old'\n", ("helper.py", 3)),
        (b"x = 1\nreturn x\n", b"", ("train.py", 2)),
        (b"\x00\x01binary", b"", ("train.py", 1)),
        (b"# coding: klingon\n", b"", ("train.py", 1)),
    ],
)
def test_code_that_does_not_compile_is_one_finding(tmp_path, script, helper, place):
    (tmp_path / "train.py").write_bytes(script)
    (tmp_path / "helper.py").write_bytes(helper)
    done = probe(tmp_path, "train.py")
    (finding,) = done.report["findings"]
    assert (done.status, finding["rule"], done.run["stopped"]) == (1, "GRD001", "crash")
    assert (finding["location"]["path"], finding["location"]["line"]) == place


def test_a_silenced_syntax_error_is_no_success(tmp_path):
    write(tmp_path / "train.py", "def f(:")
    probe(tmp_path, "--ignore", "GRD001", "train.py").assert_fails("crashed")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("def load():\n    open('data.csv')\nload()", "crashed at train.py:2 with FileNotFoundError"),
        ("import sys\nsys.exit('no data')", "ended at train.py:2 with exit: no data"),
        ("import argparse\nargparse.ArgumentParser().parse_args(['-x'])", "ended at train.py:2 with exit status 2"),
        ("import os\nos._exit(3)", "ended with exit status 3"),
        ("import os\nos.kill(os.getpid(), 9)", "too much memory"),
        ("import os, resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\nos.abort()", "killed by signal 6"),
        ("import not_installed", "No module named 'not_installed'"),
        ("input()", "EOFError"),
        ("def f(): f()\nf()", "RecursionError"),
        ("import multiprocessing, torch\nmultiprocessing.Process(target=int, args='x').start()", "ValueError"),
        ("print('hello')", "no backward pass seen: train.py finished without importing torch"),
    ],
)
def test_a_script_that_fails_by_itself(tmp_path, script, message):
    write(tmp_path / "train.py", script)
    probe(tmp_path, "--exit-zero", "train.py").assert_fails(message)


def test_a_crash_does_not_lose_what_was_found_before_it(tmp_path):
    loop = """
        model = Gated()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            model(torch.randn(2, 4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        model(torch.randn(2, 5))
    """
    script = write(tmp_path / "train.py", GATED, loop)
    done = probe(tmp_path, "train.py")
    done.assert_fails("RuntimeError: mat1 and mat2")
    assert 'train.py", line' in done.stderr  # Python's own traceback
    assert [finding["location"]["line"] for finding in done.report["findings"]] == [line_of(script)]
    assert (done.run["stopped"], done.run["steps"]) == ("crash", 3)


def test_a_script_that_never_calls_backward(tmp_path):
    write(tmp_path / "train.py", SETUP, "print(net(torch.ones(4)))")
    done = probe(tmp_path, "train.py")
    done.assert_fails("no backward pass seen", "without calling backward()", "--input")
    assert done.run["stopped"] == "finished"


@pytest.mark.parametrize("hang", ["time.sleep(1000)", "while True: pass"])
def test_a_script_that_hangs_before_it_trains(tmp_path, hang):
    write(tmp_path / "train.py", f"import time\n{hang}")
    done = probe(tmp_path, "--timeout", "3", "train.py")
    done.assert_fails("timed out after 3 s, at train.py:2", "--timeout")
    assert done.run["stopped"] == "timeout"


def test_no_torch(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    write(tmp_path / "train.py", "open('ran', 'w')")
    without_torch = "import sys; sys.modules['torch'] = None; from gradlint.cli import main; main()"
    done = run([sys.executable, "-c", without_torch, "probe", *JSON, "--python", "bare", "train.py"], tmp_path)
    done.assert_fails("torch is not installed", "bare/bin/python")
    assert not (tmp_path / "ran").exists()


def test_an_interpreter_that_is_none(tmp_path):
    write(tmp_path / "train.py", "")
    write(tmp_path / "broken", "#!/bin/sh\nexit 7").chmod(0o755)
    probe(tmp_path, "--python", "./broken", "train.py").assert_fails("did not start as a Python interpreter", "7")


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("nowhere", f"no module named `nowhere` for {sys.executable}"),
        ("package.nowhere", "no module named `package.nowhere`"),
        ("package", "without a `__main__` module"),
    ],
)
def test_a_module_that_cannot_be_run(tmp_path, module, message):
    write(tmp_path / "package" / "__init__.py", "")
    probe(tmp_path, "-m", module).assert_fails(message)
