"""What `cutover` prints besides its verdict."""

from migration_assets.cli.main import invoke
from migration_assets_tests.sources.mysql.scenario import MySqlScenario


def test_it_says_what_writes_will_lack_and_that_a_second_call_compares_nothing(
    make_scenario, mariadb, tmp_path, capsys
):
    scenario = make_scenario(MySqlScenario, source=mariadb)
    scenario.on_source(
        "CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY)", "INSERT INTO t VALUES (1)"
    )
    cutover = ["cutover", str(scenario.file), "--settle=0", f"--output={tmp_path}/r.json"]

    assert invoke(cutover) == 0
    assert ".t: Writes to the target will go without: AUTO_INCREMENT" in capsys.readouterr().out

    assert invoke([*cutover, "--full"]) == 0
    assert "Nothing was compared now" in capsys.readouterr().out
