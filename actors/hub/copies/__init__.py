"""Getting states out of workers and onto them: snapshots, saves, moves and recoveries."""
