"""Translation of srun's environment to torchrun's."""

import re
from collections.abc import Mapping

FIRST_PORT, PORT_COUNT = 15_000, 10_000


def _parse_first_host(node_list: str) -> str:
    """Return `gpu07-ib` for `gpu[07-09,12]-ib,other`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", node_list).split(",")[0]


def _parse_task_counts(tasks_per_node: str) -> list[int]:
    """Return [3, 3, 2] for `3(x2),2`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", tasks_per_node)
    return [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]


def translate_srun_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that torchrun would set for this task. Empty unless srun alone started several tasks."""
    if int(environment.get("SLURM_STEP_NUM_TASKS", "1")) <= 1 or "LOCAL_WORLD_SIZE" in environment:
        return {}
    # The step's variables and not the job's: a step may run on some of the job's nodes, and beside other steps.
    port_offset = 16 * int(environment["SLURM_JOB_ID"]) + int(environment["SLURM_STEP_ID"])
    task_counts = _parse_task_counts(environment["SLURM_STEP_TASKS_PER_NODE"])
    return {
        "MASTER_ADDR": environment.get("MASTER_ADDR") or _parse_first_host(environment["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": environment.get("MASTER_PORT") or str(FIRST_PORT + port_offset % PORT_COUNT),
        "RANK": environment["SLURM_PROCID"],
        "LOCAL_RANK": environment["SLURM_LOCALID"],
        "WORLD_SIZE": environment["SLURM_STEP_NUM_TASKS"],
        "LOCAL_WORLD_SIZE": str(task_counts[int(environment["SLURM_NODEID"])]),
    }
