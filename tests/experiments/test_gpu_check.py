import psutil

from experiments.gpu_check import run_with_timeout

HANGING_SCRIPT = """
import os, time

def block_in_child():
    print("child", os.getpid())
    time.sleep(600)

def block_in_parent():
    os.wait()

block_in_parent() if os.fork() else block_in_child()
"""


def test_timeout_dumps_stack_of_every_process_and_kills_it(tmp_path):
    log_path = tmp_path / "part.log"
    assert run_with_timeout(["-c", HANGING_SCRIPT], log_path, 2)["status"] == "timed out"
    log = log_path.read_text()
    assert "in block_in_child" in log and "in block_in_parent" in log
    child_pid = int(log.split()[1])
    assert not psutil.pid_exists(child_pid) or psutil.Process(child_pid).status() == psutil.STATUS_ZOMBIE


def test_status_follows_exit_code(tmp_path):
    statuses = [run_with_timeout(["-c", f"exit({code})"], tmp_path / "part.log", 60)["status"] for code in (0, 3)]
    assert statuses == ["passed", "failed"]
