"""Notes on what MySQL does with a write to a table, and ClickHouse will not."""

from migration_assets.sources.mysql.catalogue import Layout


def write_notes(layout: Layout) -> list[str]:
    """Returns one note that lists what the application must do itself after the cutover."""
    table, columns = layout.table, layout.copied
    features = {
        "AUTO_INCREMENT on": [c.name for c in columns if "auto_increment" in c.extra],
        "ON UPDATE on": [c.name for c in columns if "on update" in c.extra.lower()],
        "the expression that generates": [c.name for c in columns if c.is_generated],
        "the default of": [c.name for c in columns if c.default and not c.target_default],
        "uniqueness of": [f"({', '.join(key)})" for key in table.unique_keys],
        "the constraint": table.constraints,
        "the trigger": table.triggers,
    }
    lacks = [f"{what} {', '.join(names)}" for what, names in features.items() if names]
    if not table.triggers:
        lacks.append("any trigger, which only the TRIGGER privilege lets us see")
    return [f"Writes to the target will go without: {'; '.join(lacks)}."]
