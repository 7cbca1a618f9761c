"""Files, threads, progress and hardware."""
