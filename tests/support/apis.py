"""Stand-ins for Cloudflare's maintenance API and GitHub's Actions API, after their documentation."""

import base64
import json

from tests.support.http_server import Server
from tests.support.minio import REPOSITORY
from tests.support.rest_catalog import READ_ONLY_TOKEN, TOKEN

GITHUB_TOKEN = "github-token-0123456789"


class Api(Server):
    def fault(self, request):
        """Tests replace this, to answer some requests their own way."""

    def answer(self, request):
        return self.fault(request) or self.serve(request)


class Cloudflare(Api):
    ROUTE = "/client/v4/accounts/account/basin-catalog/bucket"

    def __init__(self):
        self.compaction = {"state": "enabled", "target_size_mb": "256"}
        self.of_catalog = None
        self.running_for = 0
        """How many more GETs show a compaction at work."""

    def environment(self):
        return {"R2_MAINTENANCE_URL": self.url + self.ROUTE, "R2_CATALOG_TOKEN": TOKEN}

    def serve(self, request):
        def failure(status):
            return status, {"success": False, "errors": [{"code": 10000, "message": request.token}], "result": None}

        if request.token not in (TOKEN, READ_ONLY_TOKEN):
            return failure(401)
        if (request.method, request.path) == ("GET", f"{self.ROUTE}/maintenance-configs"):
            return self._found(self.of_catalog)
        if request.path != f"{self.ROUTE}/namespaces/default/tables/comments/maintenance-configs":
            return failure(404)
        if request.method == "POST":
            if request.token == READ_ONLY_TOKEN:
                return failure(403)
            self.compaction = (self.compaction or {}) | json.loads(request.body)["compaction"]
            return 200, {"success": True, "errors": [], "result": {"compaction": self.compaction}}
        self.running_for -= 1
        if self.compaction is None:
            return self._found(None)
        idle = "disabled" if self.compaction["state"] == "disabled" else None
        return self._found(self.compaction | {"next_eligible_reason": "running" if self.running_for >= 0 else idle})

    def _found(self, compaction):
        config = {"compaction": compaction} if compaction else {}
        return 200, {"success": True, "errors": [], "result": {"maintenance_config": config}}


class GitHub(Api):
    PAGE = 3

    def __init__(self):
        self.files = {
            "ci.yml": "jobs:\n  test:\n    concurrency: ci\n",
            "etl-new-pipeline.yml": "jobs:\n  refresh:\n    uses: ./.github/workflows/_regulations-refresh.yml\n",
            "_regulations-refresh.yml": "jobs:\n  write:\n    concurrency:\n      group: comments-catalog-write\n",
            "dedupe-comments-catalog.yml": "concurrency: comments-catalog-write\njobs: {}\n",
            "seed-comments-catalog.yml": "concurrency: comments-catalog-write\njobs: {}\n",
            "fill-comment-fields.yml": (REPOSITORY / ".github/workflows/fill-comment-fields.yml").read_text(),
            "on-another-branch.yml": None,
        }
        self.states = dict.fromkeys(self.files, "active") | {"seed-comments-catalog.yml": "disabled_manually"}
        self.runs = {}
        """For a workflow, the status of its newest run at each look; after the last, it has completed."""

    def environment(self):
        return {"GITHUB_API_URL": self.url, "GITHUB_TOKEN": GITHUB_TOKEN, "GITHUB_REPOSITORY": "owner/etl"}

    def serve(self, request):
        if request.token != GITHUB_TOKEN:
            return 401, {"message": "Bad credentials"}
        names = list(self.files)
        listed = [{"id": i, "path": f".github/workflows/{n}", "state": self.states[n]} for i, n in enumerate(names)]
        match request.method, request.path.removeprefix("/repos/owner/etl/").split("/"):
            case "GET", ["actions", "workflows"]:
                page = int(request.query.get("page", 1))
                more = {"Link": f'<{self.url}{request.path}?page={page + 1}>; rel="next"'}
                body = {"total_count": len(listed), "workflows": listed[(page - 1) * self.PAGE : page * self.PAGE]}
                return 200, body, more if page * self.PAGE < len(listed) else {}
            case "GET", ["actions", "workflows", number]:
                return 200, listed[int(number)]
            case "GET", ["actions", "workflows", number, "runs"]:
                status = (self.runs.get(names[int(number)]) or ["completed"]).pop(0)
                return 200, {
                    "total_count": 2,
                    "workflow_runs": [{"id": 9, "status": status}, {"id": 8, "status": "completed"}],
                }
            case "PUT", ["actions", "workflows", number, "enable" | "disable" as action]:
                self.states[names[int(number)]] = "active" if action == "enable" else "disabled_manually"
                return 204, b""
            case "GET", ["contents", ".github", "workflows", name] if self.files[name]:
                return 200, {"encoding": "base64", "content": base64.encodebytes(self.files[name].encode()).decode()}
        return 404, {"message": "Not Found"}
