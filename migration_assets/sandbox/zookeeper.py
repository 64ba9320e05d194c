"""A local ZooKeeper, which lets the local ClickHouse servers hold Replicated tables."""

import shutil
import socket
import time
from pathlib import Path

from migration_assets.model.errors import UsageError
from migration_assets.sandbox.server import Server, free_port

# Where Debian's libzookeeper-java puts it. The jar names the libraries that it needs.
_JAR = Path("/usr/share/java/zookeeper.jar")
_MAIN = "org.apache.zookeeper.server.ZooKeeperServerMain"
_JAVA_OPTIONS = ("-Xmx128m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")


class ZooKeeperServer(Server):
    """A ZooKeeper server that keeps its data in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.port = free_port()

    def start(self) -> None:
        if not (_JAR.exists() and shutil.which("java")):
            raise UsageError("A local ZooKeeper needs Java and Debian's libzookeeper-java.")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        settings = {
            "dataDir": self.folder,
            "clientPort": self.port,
            "clientPortAddress": self.host,
            "admin.enableServer": "false",
            "forceSync": "no",
            "preAllocSize": 1024,
        }
        config = self.folder / "zoo.cfg"
        config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        command = ["java", *_JAVA_OPTIONS, "-cp", str(_JAR), _MAIN, str(config)]
        # The child that runs MySQL runs any program.
        self._spawn("pymysql", command, ports=[self.port], environment={})
        while not self._is_serving():  # The port opens first.
            time.sleep(0.05)

    def _is_serving(self) -> bool:
        with socket.create_connection((self.host, self.port), timeout=60) as connection:
            connection.sendall(b"srvr")
            return connection.recv(100).startswith(b"Zookeeper version")
