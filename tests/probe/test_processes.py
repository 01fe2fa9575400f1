"""Runs of several processes: DataLoader workers, and ranks that are merged into one report."""

import json
import signal
import sys

import pytest
import torch
from probe.support import (
    GATED,
    HEALTHY,
    JSON,
    Probed,
    assert_all_ended,
    ended,
    free_port,
    line_of,
    needs,
    probe,
    run,
    start,
    wait_for,
    write,
)

JOIN = """
    import os
    import torch.distributed as dist

    with open("pids", "a") as file:
        print(os.getpid(), file=file)
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
"""
LOOP = """
    optimizer = torch.optim.Adam(model.parameters())
    while True:
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
"""


def launcher():
    return [
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    ]


def under_torchrun(*arguments):
    return [sys.executable, "-m", *launcher(), "-m", "gradlint", "probe", *JSON, *arguments]


def torchrun(folder, *arguments):
    return run(under_torchrun(*arguments), folder)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers(tmp_path, method):
    training = f"""
        import os

        def note(worker):
            with open("pids", "a") as file:
                print(os.getpid(), file=file)

        if __name__ == "__main__":
            model = Gated()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            options = dict(num_workers=2, worker_init_fn=note, multiprocessing_context={method!r})
            for batch in torch.utils.data.DataLoader(torch.randn(800, 4), 8, **options):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
    """
    script = write(tmp_path / "train.py", GATED, training)
    done = probe(tmp_path, "train.py")
    done.assert_only_the_gate_starves(script)
    assert (done.run["notices"], done.run["created"]) == ([], ["pids"])
    assert "Traceback" not in done.stderr
    assert "leaked" not in done.stderr
    assert_all_ended(tmp_path / "pids", 2)


def test_ddp_under_torchrun_prints_one_report(tmp_path):
    """Each expert is used by one rank alone, so only the merged report is quiet."""
    experts = """
        class Experts(nn.Module):
            def __init__(self):
                super().__init__()
                self.experts = nn.ModuleList([Gated(), Gated()])

            def forward(self, x):
                return self.experts[dist.get_rank()](x)

        model = nn.parallel.DistributedDataParallel(Experts(), find_unused_parameters=True)
    """
    write(tmp_path / "train.py", HEALTHY, JOIN, experts, LOOP)
    done = torchrun(tmp_path, "train.py")
    done.assert_quiet()
    assert len(done.statuses) == 12
    assert (done.run["stopped"], done.run["steps"], done.run["notices"]) == ("steps", 5, ["Merged over 2 ranks."])
    assert "Traceback" not in done.stderr
    assert_all_ended(tmp_path / "pids", 2)


def test_ddps_unfinished_reduction_comes_with_its_cause(tmp_path):
    script = write(tmp_path / "train.py", GATED, JOIN, "model = nn.parallel.DistributedDataParallel(Gated())", LOOP)
    done = torchrun(tmp_path, "--output-file", "report.json", "train.py")
    assert done.stdout == ""
    report = (tmp_path / "report.json").read_text()
    Probed(done.status, report, done.stderr).assert_blames(script, "GRD304", "gate")
    assert "failure" not in json.loads(report)
    assert_all_ended(tmp_path / "pids", 2)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 in an old torch needs CUDA")
def test_fsdp2_under_torchrun(tmp_path):
    sharding = """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model, mesh = Gated(), init_device_mesh("cpu", (2,))
        for part in (model.body, model):
            fully_shard(part, mesh=mesh)
    """
    script = write(tmp_path / "train.py", GATED, JOIN, sharding, LOOP)
    done = torchrun(tmp_path, "train.py")
    done.assert_only_the_gate_starves(script)  # `head` has one row, so the second rank's shard of it is empty
    assert [row["shape"] for row in done.run["parameters"] if row["name"].endswith("body.weight")] == [[4, 4]]


def test_one_rank_that_crashes_ends_the_others(tmp_path):
    failing = """
        import os, time
        if os.environ["RANK"] == "1":
            open("shard-1.csv")  # culprit
        time.sleep(1000)
    """
    script = write(tmp_path / "train.py", failing)
    done = torchrun(tmp_path, "train.py")
    assert done.status != 0
    assert f"crashed at train.py:{line_of(script)} with FileNotFoundError" in done.report["failure"]


def test_ctrl_c_on_torchrun_ends_with_one_report(tmp_path):
    stuck = """
        import os, time
        with open("pids", "a") as file:
            print(os.getpid(), file=file)
        time.sleep(1000)
    """
    write(tmp_path / "train.py", stuck)
    pids = tmp_path / "pids"
    process = start(under_torchrun("train.py"), tmp_path)
    wait_for(lambda: pids.exists() and pids.read_text().count("\n") == 2)
    process.send_signal(signal.SIGINT)
    assert ended(process).run["stopped"] == "interrupted"
    assert_all_ended(pids, 2)


def test_a_launcher_under_the_probe_and_nccl_without_a_gpu(tmp_path):
    on_gpu = """
        rank = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(rank)
        model = nn.parallel.DistributedDataParallel(Gated().to(rank), device_ids=[rank], find_unused_parameters=True)
    """
    loop = LOOP.replace("8, 4", "8, 4, device=rank")
    script = write(tmp_path / "train.py", GATED, JOIN.replace("gloo", "nccl"), on_gpu, loop)
    done = probe(tmp_path, "--device", "emulate", "-m", *launcher(), "train.py")
    done.assert_only_the_gate_starves(script)
    assert (done.run["device"], done.run["notices"]) == ("emulated-cuda", ["Merged over 2 ranks."])
    assert done.report["findings"][0]["evidence"] == "both"
    assert_all_ended(tmp_path / "pids", 2)


def test_spawned_ranks_with_a_literal_cuda_and_sync_batch_norm(tmp_path):
    spawning = f"""
        import torch
        from torch import nn

        def train(rank):
            torch.distributed.init_process_group("nccl", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)
            model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.SyncBatchNorm(4), nn.Linear(4, 1)).cuda(rank)
            model = nn.parallel.DistributedDataParallel(model, device_ids=[rank])
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            while True:
                optimizer.zero_grad()
                model(torch.randn(8, 4).cuda(rank)).square().mean().backward()
                optimizer.step()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, nprocs=2)
    """
    write(tmp_path / "train.py", spawning)
    done = probe(tmp_path, "train.py", env={"CUDA_VISIBLE_DEVICES": ""})
    done.assert_quiet()
    assert (done.run["device"], done.run["notices"]) == ("emulated-cuda", ["Merged over 2 ranks."])


def test_hogwild_trains_in_forks(tmp_path):
    hogwild = """
        def train(index, model):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(8, 4)).square().mean().backward()
                optimizer.step()

        model = Gated().share_memory()
        torch.multiprocessing.start_processes(train, (model,), nprocs=2, start_method="fork")
    """
    script = write(tmp_path / "train.py", GATED, hogwild)
    done = probe(tmp_path, "train.py")
    done.assert_only_the_gate_starves(script)
    assert (done.run["stopped"], done.run["notices"]) == ("finished", ["Merged over 2 processes."])


@needs("lightning")
def test_lightning_starts_its_own_ranks(tmp_path):
    training = """
        from lightning.fabric import Fabric
        from lightning.fabric.strategies import DDPStrategy

        fabric = Fabric(accelerator="cpu", devices=2, strategy=DDPStrategy(find_unused_parameters=True))
        fabric.launch()
        model = Gated()
        model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
        while True:
            optimizer.zero_grad()
            fabric.backward(model(torch.randn(8, 4)).square().mean())
            optimizer.step()
    """
    script = write(tmp_path / "train.py", GATED, training)
    done = probe(tmp_path, "train.py", env={"MASTER_ADDR": "127.0.0.1"})
    done.assert_only_the_gate_starves(script)
    assert done.run["notices"] == ["Merged over 2 ranks."]
