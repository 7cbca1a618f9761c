"""Runs under an external launcher, with one orchestrator process for each rank."""

import re

import pytest

from hgr_lightning import run_experiment
from tests.helpers import Command, build_smoke_overrides, read_weights

RUN = "hgr_lightning.run"

# Runs the command and counts gloo's threads at exit. A remaining thread can abort the interpreter shutdown.
THREAD_COUNT_SCRIPT = """
import atexit, pathlib
from hgr_lightning import run
from hgr_lightning.commands import app

def count(moment):
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    print(f"gloo threads {moment}:", sum("gloo" in name for name in names))

if __name__ == "__main__":
    atexit.register(count, "at exit")
    app.run_hydra_app("run", run.main)
    count("after the run")
"""

# Runs the command on the second node, whose first worker fails before it joins the process group.
FAULT_SCRIPT = """
import multiprocessing, psutil
from hgr_lightning import UserError, run
from hgr_lightning.commands import app

def kill_orchestrator(*_):
    orchestrator = multiprocessing.parent_process()
    psutil.Process(orchestrator.pid).kill()
    orchestrator.join()

def raise_error(*_):
    raise UserError("This node cannot go on.")

if __name__ == "__main__":
    app.run_hydra_app("run", run.main)
else:
    from hgr_lightning.distributed import worker_process
    worker_process.initialize_worker = {fault}
"""


@pytest.fixture
def start_node(tmp_path):
    nodes = []

    def start_command(*arguments, **variables):
        nodes.append(Command(*arguments, directory=tmp_path, **variables))
        return nodes[-1]

    yield start_command
    for node in nodes:
        node.kill_processes()


def test_two_torchrun_nodes_give_weights_of_two_local_ranks(data_directory, tmp_path, port, start_node):
    torchrun = ["torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    (tmp_path / "counting.py").write_text(THREAD_COUNT_SCRIPT)
    nodes = [
        start_node(
            *torchrun, f"--node-rank={n}", "counting.py", *build_smoke_overrides(data_directory, tmp_path / "nodes")
        )
        for n in (0, 1)
    ]
    run_experiment(*build_smoke_overrides(data_directory, tmp_path / "local", "trainer.devices=2"))
    # The second node is checked first, because after its failure torchrun blocks the first for five minutes.
    assert nodes[1].wait_for_exit() == 0
    assert nodes[0].wait_for_exit() == 0
    assert read_weights(tmp_path / "nodes") == read_weights(tmp_path / "local")
    for node in nodes:
        assert re.search("gloo threads after the run: [1-9]", node.text) and "gloo threads at exit: 0" in node.text


@pytest.mark.parametrize(
    ("fault", "message"), [("kill_orchestrator", "GLOO_SOCKET_IFNAME"), ("raise_error", "This node cannot go on.")]
)
def test_node_failure_before_rendezvous_stops_other_node(data_directory, tmp_path, port, start_node, fault, message):
    (tmp_path / "fault_script.py").write_text(FAULT_SCRIPT.format(fault=fault))
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    environment |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    arguments = build_smoke_overrides(data_directory, tmp_path / "out")
    rank_zero, other_rank = (
        start_node(RUN, *arguments, RANK="0", **environment),
        start_node("fault_script", *arguments, RANK="1", **environment),
    )
    assert other_rank.wait_for_exit() != 0
    assert rank_zero.wait_for_exit(60) == 1
    assert message in rank_zero.text and "Traceback" not in rank_zero.text
