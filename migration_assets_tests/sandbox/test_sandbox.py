import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import clickhouse_connect
import clickhouse_driver
import psutil
import pytest
import trustme
import urllib3
from clickhouse_connect.driver.exceptions import DatabaseError
from tenacity import Retrying, retry_if_not_result, stop_after_delay, wait_fixed

from migration_assets.model.errors import MigrationError
from migration_assets.sandbox.clickhouse import ClickHouseServer
from migration_assets.sandbox.server import is_listening, running

PARENT = """
import pathlib, sys, time
from migration_assets.sandbox.clickhouse import ClickHouseServer
from migration_assets.sandbox.s3 import S3Server
with ClickHouseServer(pathlib.Path(sys.argv[1])) as clickhouse, S3Server() as s3:
    print(clickhouse.http_port, s3.port, flush=True)
    time.sleep(60)
"""


def eventually(condition):
    Retrying(retry=retry_if_not_result(bool), stop=stop_after_delay(30), wait=wait_fixed(0.1))(
        condition
    )


def ask(server, sql, user="default", password=""):
    headers = {"X-ClickHouse-User": user, "X-ClickHouse-Key": password}
    url = f"http://{server.host}:{server.http_port}"
    return urllib3.request("POST", url, body=sql, headers=headers)


def s3_arguments(s3, key):
    return f"'{s3.endpoint}/{s3.bucket}/sandbox/{key}', '{s3.access_key}', '{s3.secret_key}'"


def test_both_protocols_answer(source):
    assert source.rows("SELECT 1, '100%'") == [(1, "100%")]
    assert source.dump("SELECT 1, 'a' FORMAT CSV") == b'1,"a"\n'
    with clickhouse_driver.Client(
        source.host, source.tcp_port, user=source.user, password=source.password
    ) as native:
        assert native.execute("SELECT 1") == [(1,)]


def test_servers_listen_on_loopback_alone(source, s3):
    for server in (source, s3):
        connections = psutil.Process(server.pid).net_connections()
        assert {each.laddr.ip for each in connections} == {"127.0.0.1"}


def test_servers_never_look_for_cloud_credentials(source):
    assert psutil.Process(source.pid).environ()["AWS_EC2_METADATA_DISABLED"] == "true"


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM file('{file}', LineAsString)",
        "SELECT file('{file}')",
        "SELECT * FROM `{file}`",
        "INSERT INTO FUNCTION file('{file}', LineAsString) VALUES ('changed')",
        "SELECT query FROM system.query_log",
        "CREATE DATABASE sandbox_refused",
    ],
)
def test_the_default_user_can_touch_no_file_and_no_table(source, tmp_path, sql):
    file = tmp_path / "private.csv"
    file.write_text("canary\n")
    assert b"USER_SESSION_LIMIT_EXCEEDED" in ask(source, sql.format(file=file)).data
    assert file.read_text() == "canary\n"


def test_the_default_user_cannot_use_the_native_port_either(source):
    with (
        clickhouse_driver.Client(source.host, source.tcp_port) as native,
        pytest.raises(clickhouse_driver.errors.ServerException, match="session count"),
    ):
        native.execute("SELECT 1")


def test_the_working_user_needs_its_password(source):
    assert b"AUTHENTICATION_FAILED" in ask(source, "SELECT 1", source.user, "wrong").data


def test_time_zone_password_and_grants_can_be_chosen(tmp_path):
    users = {"reader": ["GRANT SELECT ON shop.*"], "nobody": []}
    with ClickHouseServer(tmp_path, timezone="Asia/Tokyo", users=users, password="<&'x") as server:
        assert server.rows("SELECT timezone()") == [("Asia/Tokyo",)]
        server.execute("CREATE DATABASE shop")
        server.execute("CREATE TABLE shop.t ORDER BY n AS SELECT 7 AS n")
        assert ask(server, "SELECT * FROM shop.t", "reader", "<&'x").data == b"7\n"
        assert b"ACCESS_DENIED" in ask(server, "DROP TABLE shop.t", "reader", "<&'x").data
        assert b"ACCESS_DENIED" in ask(server, "SELECT * FROM shop.t", "nobody", "<&'x").data


def test_tables_survive_a_kill_and_background_work_goes_on(tmp_path):
    with ClickHouseServer(tmp_path) as server:
        server.execute("CREATE DATABASE d")
        server.execute("CREATE TABLE d.t (n UInt8, at DateTime) ORDER BY n TTL at + INTERVAL 1 DAY")
        server.execute("INSERT INTO d.t VALUES (0, now())")
        server.kill()
        server.start()
        assert server.rows("SELECT n FROM d.t") == [(0,)]

        for n in range(1, 20):
            server.execute(f"INSERT INTO d.t VALUES ({n}, now())")
        eventually(lambda: server.rows("SELECT uniqExact(_part) < 20 FROM d.t") == [(1,)])
        server.execute("ALTER TABLE d.t DELETE WHERE n > 0")
        eventually(lambda: server.rows("SELECT n FROM d.t") == [(0,)])
        server.execute("INSERT INTO d.t VALUES (1, now() - INTERVAL 1 DAY + INTERVAL 1 SECOND)")
        eventually(lambda: server.rows("SELECT n FROM d.t") == [(0,)])


def test_queries_are_logged(source):
    source.execute("SELECT 'sandbox marker'")
    source.execute("SYSTEM FLUSH LOGS")
    assert source.rows("SELECT 1 FROM system.query_log WHERE query = 'SELECT ''sandbox marker'''")


def test_a_cluster_reaches_every_shard(tmp_path):
    nodes = [ClickHouseServer(tmp_path / name) for name in "ab"]
    for node in nodes:
        node.add_cluster("pair", [[each] for each in nodes])
    with running(*nodes):
        for number, node in enumerate(nodes):
            node.execute("CREATE DATABASE d")
            node.execute(f"CREATE TABLE d.t ORDER BY n AS SELECT {number} AS n")
        for node in nodes:
            assert node.rows("SELECT n FROM cluster(pair, d.t) ORDER BY n") == [(0,), (1,)]


def test_a_failed_start_says_why(tmp_path):
    with ClickHouseServer(tmp_path), pytest.raises(MigrationError, match=r"(?s)not start.*lock"):
        ClickHouseServer(tmp_path).start()


def test_both_protocols_answer_over_tls(tmp_path):
    authority, ca, pem = trustme.CA(), str(tmp_path / "ca.pem"), tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    sql = "SELECT number FROM numbers(100000)"
    with ClickHouseServer(tmp_path / "server", tls=pem) as server:
        login = {"host": server.host, "user": server.user, "password": server.password}
        https = clickhouse_connect.get_client(
            **login, port=server.https_port, secure=True, ca_cert=ca
        )
        assert len(https.query(sql).result_rows) == 100_000
        with clickhouse_driver.Client(
            **login, port=server.secure_tcp_port, secure=True, ca_certs=ca
        ) as native:
            assert len(native.execute(sql)) == 100_000


def test_servers_die_with_a_parent_that_is_killed(tmp_path):
    command = [sys.executable, "-c", PARENT, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        ports = [int(port) for port in parent.stdout.readline().split()]
        was_listening = [is_listening(port) for port in ports]
        parent.kill()
    assert was_listening == [True, True]
    eventually(lambda: not any(map(is_listening, ports)))


@pytest.mark.parametrize("key", ["plain", "a b+c=d&é'(%)/~.txt"])
def test_s3_serves_signed_requests(s3, key):
    client = s3.client()
    client.put_object(Bucket=s3.bucket, Key=f"sandbox/{key}", Body=b"content")
    assert client.get_object(Bucket=s3.bucket, Key=f"sandbox/{key}")["Body"].read() == b"content"
    assert client.list_objects_v2(Bucket=s3.bucket, Prefix=f"sandbox/{key}")["KeyCount"] == 1


@pytest.mark.parametrize("path", ["", "staging", "staging/sandbox/private", "moto-api/data.json"])
def test_s3_shows_a_browser_nothing(s3, path):
    s3.client().put_object(Bucket=s3.bucket, Key="sandbox/private", Body=b"canary")
    assert urllib3.request("GET", f"{s3.endpoint}/{path}").status == 403


@pytest.mark.parametrize("wrong", ["access_key", "secret_key"])
def test_s3_refuses_wrong_keys(source, s3, wrong):
    arguments = s3_arguments(s3, "refused.csv").replace(getattr(s3, wrong), "wrong")
    with pytest.raises(DatabaseError, match=r"InvalidAccessKeyId|SignatureDoesNotMatch|403"):
        source.execute(f"INSERT INTO FUNCTION s3({arguments}, CSV) SELECT 1")


def test_clickhouse_writes_and_reads_s3_in_several_parts(source, target, s3):
    file = f"s3({s3_arguments(s3, 'large=1.native')}, Native)"
    source.execute(f"INSERT INTO FUNCTION {file} SELECT number FROM numbers(5000000)")
    assert target.rows(f"SELECT max(number) FROM {file}") == [(4_999_999,)]


def test_backups_and_restores_run_side_by_side(source, target, s3):
    for server in (source, target):
        server.execute("CREATE DATABASE sandbox_backups")
    source.execute("CREATE TABLE sandbox_backups.t ORDER BY number AS SELECT * FROM numbers(1000)")

    def copy(name):
        place = f"S3({s3_arguments(s3, name)})"
        source.execute(f"BACKUP TABLE sandbox_backups.t TO {place}")
        target.execute(f"RESTORE TABLE sandbox_backups.t AS sandbox_backups.{name} FROM {place}")
        return target.rows(f"SELECT count() FROM sandbox_backups.{name}")

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(copy, ["one", "two", "three"])) == [[(1000,)]] * 3
