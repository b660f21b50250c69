"""A small client of Kubernetes' API server, which turns its errors into plain messages."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from tunewell.errors import first_line, require_extra
from tunewell.launch.ray.jobs import SECONDS_TO_ANSWER, Gone, Unanswered

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
IN_CLUSTER = "in-cluster"  # the context of a pod's own login


class Denied(Unanswered):
    """The user lacks a permission."""


class Exists(Unanswered):
    """The name is taken."""


def kubeconfig() -> str:
    return os.environ.get("KUBECONFIG") or "~/.kube/config"


def _has_kubeconfig() -> bool:
    return any(Path(file).expanduser().is_file() for file in kubeconfig().split(os.pathsep))


def _is_in_a_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and (SERVICE_ACCOUNT / "token").is_file()


def has_login() -> bool:
    """Return whether there is a kubeconfig, or a pod's service account, to log in with."""
    return _has_kubeconfig() or _is_in_a_pod()


class Api:
    """A Kubernetes client for one namespace and context, by default the kubeconfig's current ones.

    In a pod without a kubeconfig, it logs in as the pod's service account.
    """

    def __init__(self, namespace: str | None, context: str | None = None) -> None:
        require_extra("kubernetes", "A cluster on Kubernetes")
        from kubernetes import client

        logging.getLogger("urllib3").setLevel(logging.ERROR)
        self._settings = client.Configuration()
        is_pods = context == IN_CLUSTER or not _has_kubeconfig()
        if is_pods and _is_in_a_pod():
            self.context, usual_namespace = IN_CLUSTER, self._log_in_as_pod()
        else:
            self.context, usual_namespace = self._log_in(None if is_pods else context)
        self.namespace = namespace or usual_namespace or "default"
        self._pool = client.ApiClient(self._settings).rest_client.pool_manager

    def _log_in_as_pod(self) -> str:
        """Load the credentials of the pod's service account, and return its namespace."""
        from kubernetes.config import ConfigException, incluster_config

        token, certificate = (str(SERVICE_ACCOUNT / name) for name in ("token", "ca.crt"))
        try:
            incluster_config.InClusterConfigLoader(token, certificate).load_and_set(self._settings)
            return (SERVICE_ACCOUNT / "namespace").read_text().strip()
        except (ConfigException, OSError) as error:
            cause = first_line(error)
            raise Unanswered(f"the pod's account is unusable ({cause}); set KUBECONFIG") from None

    def _log_in(self, context: str | None) -> tuple[str, str]:
        """Load credentials from the kubeconfig, and return the context's name and namespace."""
        from kubernetes import config

        file = kubeconfig()
        try:
            contexts, active = config.list_kube_config_contexts(file)
            name = context or active["name"]
            chosen = next(each for each in contexts if each["name"] == name)
            config.load_kube_config(file, chosen["name"], self._settings)
        except Exception as error:  # the loader passes on whatever YAML or a plug-in raises
            if isinstance(error, config.ConfigException):  # another error could quote the file
                cause = first_line(error)
            elif context:
                cause = f"no context {context}"
            else:
                cause = "damaged"
            raise Unanswered(f"there is no usable kubeconfig ({cause}); set KUBECONFIG") from None
        return chosen["name"], chosen["context"].get("namespace", "")

    def send(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str]
    ) -> tuple[int, bytes]:
        """Makes a request with the user's credentials. Returns the answer's status and body."""
        import urllib3

        auth = {each["key"]: each["value"] for each in self._settings.auth_settings().values()}
        try:
            answer = self._pool.request(
                method,
                self._settings.host + path,
                body=body,
                headers=headers | auth,
                timeout=urllib3.Timeout(connect=10, read=SECONDS_TO_ANSWER),
                retries=False,
            )
        except (urllib3.exceptions.HTTPError, OSError) as error:
            cause = first_line(error).rpartition(": ")[2]
            raise Unanswered(f"{self._settings.host} gives no answer: {cause}") from None
        if answer.status >= 400 and answer.data.startswith(b'{"kind":"Status"'):
            raise self._error_for(answer.status, json.loads(answer.data)["message"])
        return answer.status, answer.data

    def call(self, method: str, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Send a request about a resource such as secrets/NAME, and return the JSON answer."""
        group = "apis/ray.io/v1" if path.startswith("rayclusters") else "api/v1"
        url = f"/{group}/namespaces/{self.namespace}/{path}"
        content = None
        if body:
            url += "?fieldValidation=Strict"
            content = json.dumps(body).encode()
        status, answer = self.send(method, url, content, {"Content-Type": "application/json"})
        if status == 404:
            raise Unanswered(
                "it has no KubeRay operator; an administrator can install one with "
                "`helm install kuberay-operator kuberay/kuberay-operator`"
            )
        if status >= 300:
            raise Unanswered(f"{self._settings.host} answers {status}")
        return dict(json.loads(answer))

    def _error_for(self, status: int, message: str) -> Unanswered:
        if status == 401:
            return Unanswered("it doesn't accept the kubeconfig's credentials; log in again")
        if status == 403:
            return Denied(
                f"a permission is missing ({message}); ask an administrator for it, "
                "or choose a namespace where you have it"
            )
        if status == 404:
            return Gone(message)
        if status == 409:
            return Exists(message)
        return Unanswered(message)
