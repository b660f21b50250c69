import subprocess
import sys
from pathlib import Path

import tiny

COMMAND = """
import atexit, sys
from tunewell.cli import main
heavy = ("deepspeed", "scipy", "torch._dynamo", "torch.distributed.tensor")
atexit.register(lambda: open("imported", "w").write(" ".join(set(heavy) & set(sys.modules))))
main()
"""
LATER_USE = """
from tunewell import late_imports
late_imports.install()
import sys, torch
from transformers import modeling_utils
from transformers.distributed import sharding_utils
from transformers.loss.loss_for_object_detection import linear_sum_assignment

assert not isinstance(torch.ones(1), torch.distributed.tensor.DTensor)
placement = sharding_utils.Shard(1)
assert "torch.distributed.tensor" not in sys.modules and "scipy" not in sys.modules

assert linear_sum_assignment([[2, 1], [1, 2]])[1].tolist() == [1, 0]
assert placement.dim == 1
from torch.distributed.tensor import Shard
assert torch.distributed.tensor is sys.modules["torch.distributed.tensor"]
assert isinstance(Shard(0), sharding_utils.Shard) and type(sharding_utils.Shard(0)) is Shard
assert sharding_utils.Shard | None == None | sharding_utils.Shard == Shard | None

class Own(sharding_utils.Shard): ...
assert Own.__bases__ == (Shard,)
assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)) == 2
assert torch._dynamo is sys.modules["torch._dynamo"]
"""


def run(*words):
    done = subprocess.run([sys.executable, "-c", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_whole_run_imports_no_compiler_solver_or_sharding(model):
    rows = tiny.write("rows.jsonl", [{"text": f"a {n}", "label": "ab"[n % 2]} for n in range(30)])
    run(COMMAND, "train", f"model={model('bert')}", f"data.train={rows}", "train.steps=1")
    assert Path("imported").read_text() == ""


def test_a_placeholder_becomes_the_real_thing_when_it_is_used():
    run(LATER_USE)
