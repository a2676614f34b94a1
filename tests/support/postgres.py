"""A real PostgreSQL server on loopback, which asks for a password."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

from adbc_driver_postgresql import dbapi
from tenacity import retry, stop_after_delay, wait_fixed

from tests.support.minio import find_program, free_port

PASSWORD = "k7Zq/w@rd#41"


class Postgres:
    """It refuses to run as root, so root runs it as nobody, in a folder that nobody can reach."""

    def __enter__(self):
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="postgres-")), free_port()
        self.url = f"postgresql://shop:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/postgres"
        (self.folder / "password").write_text(PASSWORD)
        options = {"cwd": self.folder, "stdout": subprocess.DEVNULL, "env": {"LC_ALL": "C"}}
        if os.geteuid() == 0:
            options["user"] = "nobody"
            for path in (self.folder, self.folder / "password"):
                shutil.chown(path, "nobody")
        initdb = [find_program("initdb"), "--no-sync", "--encoding=UTF8", "--auth=scram-sha-256", "--username=shop"]
        subprocess.run([*initdb, "--pwfile=password", "data"], check=True, **options)
        settings = ["--listen_addresses=127.0.0.1", f"--port={self.port}", "--unix_socket_directories=", "--fsync=off"]
        settings += ["--timezone=Asia/Tokyo", "--datestyle=German"]
        self._process = subprocess.Popen(
            [find_program("postgres"), "-D", "data", *settings], stderr=subprocess.DEVNULL, **options
        )
        try:
            retry(stop=stop_after_delay(60), wait=wait_fixed(0.1), reraise=True)(self.sql)("SELECT 1")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()
        shutil.rmtree(self.folder)

    def sql(self, *statements):
        """Return the rows of the last statement."""
        with dbapi.connect(self.url, autocommit=True) as connection, connection.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
            return cursor.fetchall()
