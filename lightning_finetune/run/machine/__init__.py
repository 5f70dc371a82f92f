"""Where a job runs: its devices and their precision, the cluster, the ranks, and the signals that stop it."""
