"""No target: the migration ends with files in the vendor's layout."""
