"""Assets, checks, jobs and sensors: the only package that knows Dagster."""
