"""Stand-ins for Hive's metastore and for Glue, each with what pyiceberg asks of it."""

import json
import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

from hive_metastore.ThriftHiveMetastore import Processor
from hive_metastore.ttypes import LockResponse, LockState, NoSuchObjectException
from thrift.protocol.TBinaryProtocol import TBinaryProtocol
from thrift.transport import TSocket, TTransport

from tests.support.http_server import Server


class Hive:
    """Speaks Thrift through the processor that pyiceberg ships."""

    def __init__(self, warehouse):
        self.warehouse, self.tables, self.databases = warehouse, {}, {}
        self.on_get = lambda: None
        self.hang_up_after_commit = False
        self._lock, self._here = threading.Lock(), threading.local()

    def __enter__(self):
        processor, here = Processor(self), self._here

        class Handler(BaseRequestHandler):
            def handle(self):
                here.connection, stream = self.request, TSocket.TSocket()
                stream.setHandle(self.request)
                protocol = TBinaryProtocol(TTransport.TBufferedTransport(stream))
                with suppress(TTransport.TTransportException):
                    while True:
                        processor.process(protocol, protocol)

        self._server = ThreadingTCPServer(("127.0.0.1", 0), Handler)
        self._server.daemon_threads = True
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.properties = {"uri": f"thrift://127.0.0.1:{self._server.server_address[1]}", "warehouse": self.warehouse}
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def create_database(self, database):
        self.databases[database.name] = database

    def get_database(self, name):
        return self.databases[name]

    def create_table(self, table):
        self.tables[table.dbName, table.tableName] = table

    def get_table(self, database, name):
        self.on_get()
        if (database, name) not in self.tables:
            raise NoSuchObjectException(name)
        return self.tables[database, name]

    def alter_table_with_environment_context(self, database, name, table, context):
        self.tables[database, name] = table
        if self.hang_up_after_commit:
            self._lock.release()
            self._here.connection.shutdown(socket.SHUT_RDWR)

    def lock(self, request):
        return LockResponse(1, LockState.ACQUIRED if self._lock.acquire(blocking=False) else LockState.NOT_ACQUIRED)

    def unlock(self, request):
        self._lock.release()


def glue_error(name, status=400):
    return status, {"__type": name, "Message": "as Glue words it"}


class Glue(Server):
    """One database. With `only`, the caller has rights to that table and to no other."""

    def __init__(self, warehouse):
        self.warehouse, self.tables, self.only, self.on_updates = warehouse, {}, None, []

    @property
    def properties(self):
        keys = {"glue.access-key-id": "a-dummy-key", "glue.secret-access-key": "a-dummy-secret"}
        return keys | {
            "type": "glue",
            "glue.endpoint": self.url,
            "glue.region": "us-east-1",
            "warehouse": self.warehouse,
        }

    def answer(self, request):
        body = json.loads(request.body)
        match request.headers["X-Amz-Target"].removeprefix("AWSGlue."):
            case "CreateDatabase" | "GetDatabase":
                return 200, {"Database": {"Name": "default"}}
            case "GetTable" if self.only not in (None, body["Name"]):
                return glue_error("AccessDeniedException")
            case "GetTable" if (body["DatabaseName"], body["Name"]) in self.tables:
                return 200, {"Table": self.tables[body["DatabaseName"], body["Name"]]}
            case "CreateTable":
                return self._put(body)
            case "UpdateTable":
                step = self.on_updates.pop(0) if self.on_updates else lambda apply: apply()
                return step(lambda: self._put(body))
        return glue_error("EntityNotFoundException")

    def _put(self, body):
        name = (body["DatabaseName"], body["TableInput"]["Name"])
        version = self.tables.get(name, {}).get("VersionId")
        if version != body.get("VersionId"):
            return glue_error("ConcurrentModificationException")
        self.tables[name] = body["TableInput"] | {"DatabaseName": name[0], "VersionId": str(int(version or 0) + 1)}
        return 200, {}
