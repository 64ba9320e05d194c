"""Shows where a migration stands and what a run would do. Changes nothing."""
