"""What `hf upload` asks of a Hub, added to the local one."""

import base64
import json
import re

from support.hub import Refusal


def accept_uploads(hub):
    class Handler(hub._server.RequestHandlerClass):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            reply = json.dumps(_answer(hub, self.path, body)).encode()
            self.send_response(200)
            self.send_header("Content-Length", len(reply))
            self.end_headers()
            self.wfile.write(reply)

    hub._server.RequestHandlerClass = Handler


def _answer(hub, path, body):
    if path == "/api/repos/create":
        wanted = json.loads(body)
        repo_id = f"{wanted['organization']}/{wanted['name']}"
        try:
            hub._commit(repo_id, "main")
        except Refusal:
            hub.publish(repo_id, {".gitattributes": b""}, "main")
        return {"url": f"{hub.url}/{wanted['type']}s/{repo_id}"}
    repo_id, action, branch = re.fullmatch(r"/api/kernels/([^/]+/[^/]+)/(\w+)/([^/?]+).*", path).groups()
    if action == "preupload":
        modes = {"uploadMode": "regular", "shouldIgnore": False}
        return {"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]}
    files = dict(hub._commits[repo_id, hub._commit(repo_id, "main" if action == "branch" else branch)])
    for change in map(json.loads, body.splitlines() if action == "commit" else ()):
        if change["key"] == "file":
            files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
        elif change["key"] == "deletedFile":
            del files[change["value"]["path"]]
    commit = hub.publish(repo_id, files, branch)
    return {"commitOid": commit, "commitUrl": f"{hub.url}/kernels/{repo_id}/commit/{commit}"}
