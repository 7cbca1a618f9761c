"""Check a new machine: python -m experiments.gpu_check OUTPUT [--data CCP_ROOT] [--parts NAME ...] [KEY=VALUE ...].

The parts run in order, each with a timeout and a log in OUTPUT. A part that times out has the Python stacks of all
its processes appended to its log. OUTPUT/gpu_check.json is updated after each part. Overrides apply to `ccp_semi`.
"""

import argparse
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from experiments.costs import describe_machine
from experiments.tables import update_json
from hgr_lightning.commands.app import compose_config, exit_on_user_error, validate_run_config
from hgr_lightning.selftraining.stage_cache import MARKER
from hgr_lightning.utils.files import read_json

REPOSITORY = Path(__file__).parents[1]
TIMEOUT_SECONDS = {"smoke": 300, "tests": 900, "ccp_semi": 3600, "benchmark": 3600}
STACK_DUMP_SECONDS = 2
GPU_TESTS = ("tests/integration/test_gpu.py", "tests/commands/test_commands.py", "-k", "test_gpu or loader_processes")


def _dump_stacks_and_kill(root: psutil.Process, log_path: Path) -> None:
    """Abort each process, so that faulthandler prints its stacks. All are suspended first, or one would end others."""
    processes = [root, *root.children(recursive=True)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.suspend()
    for process in reversed(processes):
        with suppress(psutil.NoSuchProcess):
            with log_path.open("a") as log:
                print(f"\n--- Process {process.pid}, child of {process.ppid()}", file=log)
            process.send_signal(signal.SIGABRT)
            process.resume()
            deadline = time.monotonic() + STACK_DUMP_SECONDS
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.02)
            process.kill()
    root.wait()


def run_with_timeout(arguments: Sequence[str], log_path: Path, timeout_seconds: float) -> dict[str, Any]:
    """Run Python with `arguments`, and return its status (passed, failed or timed out) and duration."""
    start = time.monotonic()
    log_path.write_text("")
    with log_path.open("a") as log:
        process = psutil.Popen(
            [sys.executable, *arguments],
            stdout=log,
            stderr=subprocess.STDOUT,
            cwd=REPOSITORY,
            env=os.environ | {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"},
        )
    try:
        status = "failed" if process.wait(timeout_seconds) else "passed"
    except psutil.TimeoutExpired:
        _dump_stacks_and_kill(process, log_path)
        status = "timed out"
    return {"status": status, "seconds": time.monotonic() - start}


def _summarize_run(run_directory: Path, start_time: float) -> dict[str, Any]:
    """Return a finished run's scores, and the duration of each stage that was computed after `start_time`."""
    metrics = read_json(run_directory / "metrics.json")
    stage_seconds, previous_time = {}, start_time
    for end_time, stage in sorted((p.stat().st_mtime, p.parent.name) for p in run_directory.glob(f"store/*/{MARKER}")):
        if end_time > start_time:
            stage_seconds[stage], previous_time = end_time - previous_time, end_time
    phases = ("snet", "rnet", "retrain")
    return {
        "val_miou": {phase: metrics[phase]["miou"] for phase in phases if phase in metrics},
        "hidden_miou": {k: v["miou"] for k, v in metrics.get("rnet", {}).get("pseudo_labels", {}).items()},
        "stage_seconds": stage_seconds,
    }


def _build_arguments(part: str, output: Path, data_root: Path | None, overrides: Sequence[str]) -> list[str]:
    run = ["-m", "hgr_lightning.run", f"output={output / part}", "wandb.mode=offline"]
    if part == "smoke":
        return [
            *run,
            "+experiment=custom_semi",
            "+debug=smoke",
            "data=figures",
            "data.train_count=12",
            "data.val_count=4",
            "data.labeled_fraction=0.5",
        ]
    if part == "tests":
        # Without capture, the stack dumps of the tests' subprocesses reach the log.
        return [
            "-m",
            "pytest",
            *GPU_TESTS,
            "-v",
            "--capture=no",
            "--numprocesses=auto",
            "--maxprocesses=6",
        ]
    if data_root is None:
        from hgr_lightning.data.formats.ccp import download_ccp

        data_root = download_ccp(str(validate_run_config(compose_config("run", "data=ccp")).data.url))
    if part == "ccp_semi":
        return [*run, "+experiment=ccp_semi", f"data.root={data_root}", *overrides]
    return ["-m", "experiments.bench", str(output), str(data_root)]


@exit_on_user_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--data", type=lambda path: Path(path).absolute(), help="CCP's root; downloaded by default")
    parser.add_argument("--parts", nargs="+", choices=TIMEOUT_SECONDS, default=list(TIMEOUT_SECONDS))
    parser.add_argument("--timeout", type=float, help=f"seconds for each part, instead of {TIMEOUT_SECONDS}")
    arguments = parser.parse_intermixed_args()
    output = arguments.output.absolute()
    results_path = output / "gpu_check.json"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    update_json(results_path, ["machine"], describe_machine())
    failed_parts = []
    for part in arguments.parts:
        command = _build_arguments(part, output, arguments.data, arguments.overrides)
        log_path, start_time = output / f"{part}.log", time.time()
        result = run_with_timeout(command, log_path, arguments.timeout or TIMEOUT_SECONDS[part])
        if result["status"] != "passed":
            failed_parts.append(part)
        elif part in ("smoke", "ccp_semi"):
            result |= _summarize_run(output / part, start_time)
        if part == "ccp_semi":
            result["overrides"] = arguments.overrides
        update_json(results_path, [part], result)
        print(f"{part}: {result['status']} after {result['seconds']:.0f} s. Log: {log_path}", flush=True)
    if failed_parts:
        raise SystemExit(f"Error: these parts did not pass: {', '.join(failed_parts)}.")


if __name__ == "__main__":
    main()
