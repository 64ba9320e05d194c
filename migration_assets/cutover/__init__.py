"""Decides whether the target can replace the source, seals it, and cleans up afterwards.

`readiness` keeps the evidence that the rows are equal, and `preflight` checks all else. `verdict`
turns both into a report. `seal` locks the target against runs, and `clean` frees the bucket.
"""
