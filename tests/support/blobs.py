"""Stand-ins for Azure's Blob service and for Google Cloud Storage's JSON API."""

import base64
import hashlib
import re
from email.utils import formatdate
from xml.sax.saxutils import escape

from tests.support.http_server import Server


def etag(content):
    return f'"0x{hashlib.sha256(content).hexdigest()[:16].upper()}"'


class AzureBlobs(Server):
    """The container `lake` of the account `account`."""

    warehouse = "abfss://lake@account.dfs.core.windows.net/warehouse"

    def __init__(self):
        self.blobs, self._blocks, self._since = {}, {}, formatdate(usegmt=True)
        self.fault = lambda request: None

    @property
    def properties(self):
        key = base64.b64encode(b"a dummy key of the account").decode()
        parts = f"DefaultEndpointsProtocol=http;AccountName=account;AccountKey={key};BlobEndpoint={self.url}/account;"
        return {"adls.connection-string": parts, "adls.account-name": "account", "adls.account-key": key}

    def answer(self, request):
        name = request.path.removeprefix("/account/lake").lstrip("/")
        if fault := self.fault(request):
            return fault
        match request.method, request.query.get("comp"):
            case "GET", "list":
                return self._listing(request.query.get("prefix", ""), request.query.get("delimiter"))
            case _ if not name:
                return 200, b""
            case "PUT", "block":
                self._blocks[name, request.query["blockid"]] = request.body
                return 201, b""
            case "PUT", "blocklist":
                ids = re.findall(r"<Latest>(.*?)</Latest>", request.body.decode())
                self.blobs[name] = b"".join(self._blocks[name, each] for each in ids)
                return 201, b""
            case "PUT", None:
                self.blobs[name] = request.body
                return 201, b""
            case _ if name not in self.blobs:
                return azure_error(404, "BlobNotFound")
            case "DELETE", None:
                del self.blobs[name]
                return 202, b""
        content = self.blobs[name]
        facts = {"ETag": etag(content), "Last-Modified": self._since, "x-ms-blob-type": "BlockBlob"}
        if request.method == "HEAD":
            return 200, content, facts
        first, last = map(int, re.findall(r"\d+", request.headers["x-ms-range"]))
        last = min(last, len(content) - 1)
        return 206, content[first : last + 1], facts | {"Content-Range": f"bytes {first}-{last}/{len(content)}"}

    def _listing(self, prefix, delimiter):
        items = {}
        for name, content in sorted(self.blobs.items()):
            if not name.startswith(prefix):
                continue
            head, cut, _ = name.removeprefix(prefix).partition(delimiter) if delimiter else ("", "", "")
            if cut:
                items[head] = f"<BlobPrefix><Name>{escape(prefix + head + cut)}</Name></BlobPrefix>"
            else:
                items[name] = (
                    f"<Blob><Name>{escape(name)}</Name><Properties><Last-Modified>{self._since}</Last-Modified>"
                    f"<Etag>{etag(content)}</Etag><Content-Length>{len(content)}</Content-Length>"
                    "<Content-Type>application/octet-stream</Content-Type><BlobType>BlockBlob</BlobType></Properties></Blob>"
                )
        page = f'<EnumerationResults ContainerName="lake"><Blobs>{"".join(items.values())}</Blobs></EnumerationResults>'
        return 200, page.encode(), {"Content-Type": "application/xml"}


def azure_error(status, code):
    body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
    return status, body, {"x-ms-error-code": code, "Content-Type": "application/xml"}


class GoogleObject(Server):
    """Serves `content` under any name."""

    content, etag = b"first", "CKih16GjycICEAE="

    @property
    def properties(self):
        return {
            "gcs.service.host": self.url,
            "gcs.oauth2.token": "a-dummy-token",
            "gcs.oauth2.token-expires-at": "4102444800000",
        }

    def answer(self, request):
        if request.query.get("alt") == "media":
            return 200, self.content
        facts = {"bucket": "lake", "name": "file", "generation": "1", "size": str(len(self.content))}
        return 200, facts | {"etag": self.etag}
