"""Files that someone else exported, with no manifest."""
