"""Environment variables that keep a local run on this machine."""

LOCAL_ONLY = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DAGSTER_DISABLE_TELEMETRY": "true",
}
