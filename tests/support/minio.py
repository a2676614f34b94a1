"""A real S3 server, and a proxy in front of it that fails on request."""

import http.client
import json
import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import boto3
import requests
from botocore.config import Config
from tenacity import retry, stop_after_delay, wait_fixed

from tests.support.http_server import Server, free_port

REPOSITORY = Path(__file__).parents[2]
ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key-0123456789"


def find_program(name):
    return shutil.which(name, path=f"{REPOSITORY}/.tools/conda/bin{os.pathsep}{os.environ['PATH']}")


@retry(stop=stop_after_delay(120), wait=wait_fixed(0.1), reraise=True)
def wait_for(url):
    requests.get(url, timeout=5).raise_for_status()


class Minio:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.properties = {
            "s3.endpoint": self.url,
            "s3.region": "us-east-1",
            "s3.access-key-id": ACCESS_KEY,
            "s3.secret-access-key": SECRET_KEY,
        }

    def __enter__(self):
        settings = {"ROOT_USER": ACCESS_KEY, "ROOT_PASSWORD": SECRET_KEY, "BROWSER": "off", "UPDATE": "off"}
        self._process = subprocess.Popen(
            [find_program("minio"), "server", "--quiet", "--address", f"127.0.0.1:{self.port}", self.folder],
            env={"HOME": str(self.folder), "CI": "true", **{f"MINIO_{k}": v for k, v in settings.items()}},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_for(f"{self.url}/minio/health/cluster")
        self.s3 = self.client("s3")
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def client(self, service):
        return boto3.client(
            service,
            endpoint_url=self.url,
            region_name="us-east-1",
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET_KEY,
            config=Config(retries={"max_attempts": 8}),
        )

    def new_bucket(self):
        name = f"bucket-{secrets.token_hex(6)}"
        self.s3.create_bucket(Bucket=name)
        return f"s3://{name}"

    def public_copy(self, folder):
        """A bucket that anyone may read, holding a folder's files."""
        url = self.new_bucket()
        name = url.removeprefix("s3://")
        resources = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
        rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": resources}
        self.s3.put_bucket_policy(Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
        for path in folder.rglob("*"):
            if path.is_file():
                self.s3.put_object(Bucket=name, Key=str(path.relative_to(folder)), Body=path.read_bytes())
        return url

    def objects(self, url):
        name = url.removeprefix("s3://")
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=name)
        return {f"{url}/{o['Key']}" for page in pages for o in page.get("Contents", ()) if not o["Key"].endswith("/")}


def s3_error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode(), {"Content-Type": "text/xml"}


class FaultyProxy(Server):
    """Passes requests on as they are, unless `fault(request)` gives an answer of its own."""

    def __init__(self, minio, fault=lambda request: None):
        self.port, self.fault = minio.port, fault
        self.answered = []  # The size of each body that came from the store.

    def answer(self, request):
        if answer := self.fault(request):
            return answer
        upstream = http.client.HTTPConnection("127.0.0.1", self.port)
        chunked = request.headers.get("Transfer-Encoding") == "chunked"
        upstream.request(request.method, request.target, request.body, dict(request.headers), encode_chunked=chunked)
        response = upstream.getresponse()
        headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
        body = response.read()
        upstream.close()
        self.answered.append(len(body))
        return response.status, body, headers


@contextmanager
def behind(lake, fault=lambda request: None):
    """The product reaches the table's storage through a proxy, and the other writers do not."""
    with FaultyProxy(lake.minio, fault) as proxy:
        lake.front.vend = lambda: {**lake.minio.properties, "s3.endpoint": proxy.url}
        yield proxy
    lake.front.vend = lambda: lake.minio.properties
