"""Which operations of torch.distributed cut the graph, as the observer sees them."""

import json
import subprocess
import sys

SCRIPT = """
import json, os, torch, torch.distributed as dist, torch.distributed.nn, gradlint
from torch import nn

def gathered_by(name):
    def gather(features):
        out = torch.empty(6, 4)
        with torch.set_grad_enabled(name == "all_gather"):  # on gloo, the others refuse to run with gradients on
            getattr(dist, name)([out] if name == "all_gather" else out, features)
        return out
    return gather

def errors(exchange):
    with gradlint.watch() as run:
        encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
        optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            head(exchange(encoder(torch.randn(6, 4)))).square().mean().backward()
            optimizer.step()
    return [[finding.rule, *finding.victims] for finding in run.report.findings]

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
plain = [name for name in ("all_gather", "all_gather_into_tensor", "all_gather_single") if hasattr(dist, name)]
differentiable = [lambda x: dist.nn.all_reduce(x) - x.detach().mean(), lambda x: dist.nn.all_gather(x)[0]]
print(json.dumps([[errors(gathered_by(name)) for name in plain], list(map(errors, differentiable))]), flush=True)
os._exit(0)  # taking a gloo group down can hang
"""


def test_only_the_plain_gathers_cut(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    plain, differentiable = json.loads(subprocess.check_output([sys.executable, script], timeout=120))
    assert len(plain) >= 2
    assert plain == [[["GRD306", "encoder.weight", "encoder.bias"]]] * len(plain)
    assert differentiable == [[], []]
