"""The arithmetic, compiled by numba, and the jobs that run it on a few megabytes at a time."""
