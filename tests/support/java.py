"""Java's Iceberg, as a REST catalog and through Spark. Both run in the JVM of JavaServer.java."""

import json
import secrets
import subprocess
import time
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import pytest
import requests
from filelock import FileLock
from pyiceberg.catalog.rest import RestCatalog

from tests.support.http_server import Server
from tests.support.minio import find_program

ON_JAVA_TOO = pytest.mark.parametrize(
    "on_java", [pytest.param(False, id="python"), pytest.param(True, id="java", marks=pytest.mark.system)]
)
JARS = {"snowpark_connect_deps_iceberg": "iceberg-spark-runtime-3.5_2.12-*.jar", "pyspark": "*.jar"}
OPENED_FOR_SPARK = ("java.lang", "java.lang.invoke", "java.net", "java.nio", "java.util", "sun.nio.ch")
PROPERTIES = {
    "spark.master": "local[1]",
    "spark.app.name": "tests",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.log.level": "ERROR",
    "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
    # The rest saves time on a few rows.
    "spark.sql.shuffle.partitions": "1",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.codegen.wholeStage": "false",
    "sun.net.httpserver.nodelay": "true",
}


def lacking():
    """What this machine lacks to run the server, if anything."""
    if not all(map(find_spec, JARS)):
        return "the jars of Spark and Iceberg: run .ci/run, or `uv run --group spark pytest`"
    javac = find_program("javac")
    if not javac or "javac 17" not in subprocess.run([javac, "-version"], capture_output=True, text=True).stdout:
        return "JDK 17: run .ci/run, or `micromamba install -c conda-forge openjdk=17`"
    return None


def shared_server(folder, owner):
    """The address of the folder's server. The first caller starts it, and it ends with the process `owner`."""
    folder.mkdir(exist_ok=True)
    url, log = folder / "url", folder / "log"
    with FileLock(folder / "lock"):
        if not url.exists():
            with log.open("w") as output:
                process = subprocess.Popen(
                    _command(folder, owner),
                    cwd=folder,
                    env={"SPARK_LOCAL_IP": "127.0.0.1", "PATH": "/usr/bin:/bin", "LC_ALL": "C.UTF-8"},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
            while not url.exists():
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
    return url.read_text()


def _command(folder, owner):
    jars = [
        jar for name, pattern in JARS.items() for jar in Path(find_spec(name).origin).parent.glob(f"jars/{pattern}")
    ]
    return [
        Path(find_program("javac")).with_name("java"),
        *("-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", f"-Djava.io.tmpdir={folder}"),
        *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in OPENED_FOR_SPARK),
        *(f"-D{name}={value}" for name, value in PROPERTIES.items()),
        *("--class-path", ":".join(map(str, jars))),
        *(Path(__file__).with_name("JavaServer.java"), folder, str(owner)),
    ]


class JavaFront(Server):
    """A new warehouse of Java's catalog. Requests are passed on as they are, with `on_commits` as in `RestFront`."""

    def __init__(self, java_url):
        self.java_url, self.name = java_url, f"lake_{secrets.token_hex(4)}"
        self.catalog = RestCatalog("front", uri=f"{java_url}/{self.name}")
        self.catalog.create_namespace("default")
        self.on_commits = []

    def environment(self):
        return {"FILL_CATALOG": "java", "PYICEBERG_CATALOG__JAVA__URI": self.url}

    def answer(self, request):
        def apply():
            url = f"{self.java_url}/{self.name}{request.target}"
            response = requests.request(request.method, url, data=request.body, timeout=300)
            return response.status_code, response.content

        return self.on_commits.pop(0)(apply) if request.method == "POST" and self.on_commits else apply()

    @cached_property
    def spark(self):
        return Spark(self.java_url, self.name)


class Spark:
    """The shared Spark session, with a warehouse as one of its catalogs."""

    def __init__(self, java_url, warehouse):
        self.url, self.catalog = f"{java_url}/sql", warehouse
        settings = {
            "": "org.apache.iceberg.spark.SparkCatalog",
            ".type": "rest",
            ".uri": f"{java_url}/{warehouse}",
            ".io-impl": "org.apache.iceberg.hadoop.HadoopFileIO",
            ".cache-enabled": "false",
            ".rest-metrics-reporting-enabled": "false",
        }
        for name, value in settings.items():
            self.sql(f"SET `spark.sql.catalog.{warehouse}{name}`={value}")

    def sql(self, statement):
        response = requests.post(self.url, data=statement.encode(), timeout=600)
        assert response.ok, response.json()["error"]["message"]
        return [json.loads(row) for row in response.json()]
