"""The orchestrator of a run, its stages and their cache, and the jobs that workers execute."""
