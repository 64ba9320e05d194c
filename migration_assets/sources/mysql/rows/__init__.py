"""`sync: rows`: stages the keys that the binlog shows to have changed, and reads their rows."""
