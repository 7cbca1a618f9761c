# -m hydra/launcher=slurm hydra.launcher.partition=NAME trainer.devices=4
# Each job is one SLURM task, which starts a worker for each of its GPUs.
defaults:
  - submitit_slurm

nodes: 1
tasks_per_node: 1
gpus_per_node: ${max_devices:}  # The largest trainer.devices of the sweep
cpus_per_task: 16
mem_gb: 64
timeout_min: 1440
# A job that runs out of time is queued again, and resumes from its checkpoint.
max_num_timeout: 20
