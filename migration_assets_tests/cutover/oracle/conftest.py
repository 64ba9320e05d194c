from collections import Counter, defaultdict


def pytest_terminal_summary(terminalreporter):
    """Prints, for each kind of migration, how many seeds had each outcome."""
    outcomes = defaultdict(Counter)
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        if outcome := dict(getattr(report, "user_properties", ())).get("cutover"):
            outcomes[report.head_line.partition("[")[0]][outcome] += 1
    for test, counts in sorted(outcomes.items()):
        figures = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
        terminalreporter.write_line(f"{test}: {figures}")
