"""Marks a training pod as failed once its grace period is over and no kubelet has reported its end.

A Job with a failure policy replaces only pods that have failed, and the pod of a dead node never does. Kubernetes waits
because that pod may still run. That does no harm here: a job refuses a host whose ranks another has taken.
"""

import json
import os
import ssl
import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

LABEL = "rankguard/replace-when-lost=true"
OVERDUE_SECONDS = 30  # a living kubelet reports sooner
POLL_SECONDS = 20
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT_SECONDS = 30
_PAGE = 100
# With this condition, the Job's failure policy does not count the failure.
_FAILED = {"phase": "Failed", "conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "PodLost"}]}

Pod = dict[str, Any]


class PodApi:
    """The pods of this pod's own namespace."""

    def __init__(self, account: Path) -> None:
        host = os.environ["KUBERNETES_SERVICE_HOST"]
        server = f"{f'[{host}]' if ':' in host else host}:{os.environ['KUBERNETES_SERVICE_PORT']}"
        self._url = f"https://{server}/api/v1/namespaces/{(account / 'namespace').read_text()}/pods"
        self._token = account / "token"  # the kubelet renews it
        trust = ssl.create_default_context(cafile=account / "ca.crt")
        self._opener = build_opener(ProxyHandler({}), HTTPSHandler(context=trust))

    def labelled(self) -> Iterator[Pod]:
        query = {"labelSelector": LABEL, "limit": _PAGE, "continue": ""}
        while True:
            page = self._call("GET", f"?{urlencode(query)}")
            yield from page["items"]
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                return

    def fail(self, pod: Pod) -> None:
        """It is refused if the pod has changed since it was listed."""
        metadata = pod["metadata"]
        patch = {"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": _FAILED}
        self._call("PATCH", f"/{metadata['name']}/status", json.dumps(patch).encode())

    def _call(self, method: str, path: str, body: bytes | None = None) -> Any:
        headers = {
            "Authorization": f"Bearer {self._token.read_text()}",
            "Content-Type": "application/strategic-merge-patch+json",
        }
        request = Request(self._url + path, body, headers, method=method)
        with self._opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
            return json.load(response)


def is_lost(pod: Pod, now: datetime) -> bool:
    grace_ends = pod["metadata"].get("deletionTimestamp")
    if not grace_ends or pod["status"].get("phase") in ("Succeeded", "Failed"):
        return False
    return (now - datetime.fromisoformat(grace_ends)).total_seconds() > OVERDUE_SECONDS


def main(account: Path) -> None:
    api = PodApi(account)
    while True:
        try:
            for pod in api.labelled():
                if is_lost(pod, datetime.now(UTC)):
                    api.fail(pod)
                    print(f"pod {pod['metadata']['name']} is lost, and is marked as failed", flush=True)
        except OSError as error:
            print(f"a call to the API server failed: {error}", file=sys.stderr, flush=True)
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    main(_ACCOUNT)
