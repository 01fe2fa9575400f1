"""The write guard and the trackers, through the real command."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from probe.support import SETUP, needs, probe, snapshot, write

DESTRUCTIVE = """
    import os, shutil, subprocess, sys

    shutil.rmtree("out")
    os.makedirs("out")
    subprocess.run([sys.executable, "-c", "open('notes.txt', 'w').write('new')"], check=True)
    assert open("notes.txt").read() == "new"
    while True:
        loss = step()
        torch.save(net.state_dict(), "best.pt")
        torch.save(optimizer.state_dict(), "last.bin")
        assert torch.equal(torch.load("best.pt", weights_only=True)["weight"], net.weight)
        with open("losses.csv", "a") as log:
            print(loss, file=log)
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    for name in ("best.pt", "notes.txt", "out/model.pt"):
        write(folder / name, "precious")
    write(folder / "train.py", SETUP, DESTRUCTIVE)
    return folder


def test_a_checkpoint_and_an_output_folder_are_intact_afterwards(project, tmp_path):
    before, scratch = snapshot(project), tmp_path / "scratch"
    scratch.mkdir()
    done = probe(project, "train.py", env={"TMPDIR": str(scratch)})
    done.assert_quiet()
    after = snapshot(project)
    assert after.pop("losses.csv").count(b"\n") == 4
    assert after == before
    assert done.run["diverted"] == ["best.pt", "last.bin", "notes.txt", "out/"]
    assert done.run["created"] == ["losses.csv"]
    assert list(scratch.glob("gradlint*")) == []


def test_allow_writes_lifts_the_guard(project):
    done = probe(project, "--allow-writes", "train.py")
    done.assert_quiet()
    after = snapshot(project)
    assert sorted(after) == ["best.pt", "last.bin", "losses.csv", "notes.txt", "out", "train.py"]
    assert b"precious" not in after.values()
    assert done.run["diverted"] == []


def test_trackers_are_told_to_stay_off_whatever_the_user_has_set(tmp_path):
    write(tmp_path / "train.py", "import os; print(os.environ['WANDB_MODE'], os.environ['MLFLOW_TRACKING_URI'])")
    done = probe(tmp_path, "train.py", env={"WANDB_MODE": "online", "MLFLOW_TRACKING_URI": "sqlite:///runs.db"})
    assert done.stderr.startswith("disabled file://")


@pytest.fixture
def dashboard():
    """A server on loopback that counts its requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(400)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


WANDB = """
    import sys, wandb
    wandb.login(key="0" * 40, host=sys.argv[1])
    run = wandb.init(project="p", mode="online", config={"lr": 0.1})
    wandb.watch(net)
    while run.config.lr:
        wandb.log({"loss": step()})
"""
MLFLOW = """
    import sys, mlflow
    mlflow.set_tracking_uri(sys.argv[1])
    mlflow.set_experiment("p")
    mlflow.MlflowClient(sys.argv[1]).search_experiments()
    with mlflow.start_run():
        while True:
            mlflow.log_metric("loss", step())
"""


@pytest.mark.parametrize(
    "script",
    [pytest.param(WANDB, marks=needs("wandb"), id="wandb"), pytest.param(MLFLOW, marks=needs("mlflow"), id="mlflow")],
)
def test_a_tracker_that_the_script_turns_on_reaches_no_server(tmp_path, dashboard, script):
    address, requests = dashboard
    write(tmp_path / "train.py", SETUP, script)
    env = {"WANDB_BASE_URL": address, "HOME": str(tmp_path), "DO_NOT_TRACK": "true"}
    done = probe(tmp_path, "train.py", address, env=env)
    done.assert_quiet()
    assert (done.run["stopped"], requests) == ("steps", [])
