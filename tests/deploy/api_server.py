"""A real kube-apiserver and its etcd, with no node, scheduler or controller."""

import contextlib
import http.client
import json
import secrets
import ssl

import trustme
import yaml

from deploy.programs import own_loopback, patiently, server

_PORT = 16443


class ApiServer:
    def __init__(self, folder, stack):
        self._host, self._token = own_loopback(), secrets.token_hex(16)
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.crt")
        certificate = authority.issue_cert(self._host)
        certificate.cert_chain_pems[0].write_to_path(folder / "tls.crt")
        certificate.private_key_pem.write_to_path(folder / "tls.key")
        self._trust = ssl.create_default_context(cafile=folder / "ca.crt")
        (folder / "tokens.csv").write_text(f"{self._token},admin,1,system:masters\n")
        store, peer = (f"http://{self._host}:{port}" for port in (12379, 12380))
        etcd = (
            *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            f"--initial-cluster=default={peer}",
        )
        api = (
            *(f"--etcd-servers={store}", f"--bind-address={self._host}", f"--secure-port={_PORT}"),
            *(f"--advertise-address={self._host}", "--endpoint-reconciler-type=none"),
            *("--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key"),
            *("--service-account-key-file=tls.key", "--service-account-signing-key-file=tls.key"),
            *("--service-account-issuer=test", "--token-auth-file=tokens.csv"),
            *("--service-cluster-ip-range=192.0.2.0/24", "--authorization-mode=RBAC"),
            "--disable-admission-plugins=ServiceAccount",  # no controller makes the default one
        )
        running = [
            stack.enter_context(server(folder, *command))
            for command in (("etcd", *etcd), ("kube-apiserver", *api))
        ]
        patiently(lambda: all(r() for r in running) and self.call("GET", "/readyz")[0] == 200)
        self._authority, self.kubeconfig = folder / "ca.crt", folder / "kubeconfig"
        self.write_kubeconfig(self.kubeconfig, self._token)

    def call(self, method, path, body=None, token=None):
        """Returns the status and the text. A field that the API does not know is an error."""
        connection = http.client.HTTPSConnection(self._host, _PORT, context=self._trust, timeout=60)
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {
            "Authorization": f"Bearer {token or self._token}",
            "Content-Type": f"application/{kind}",
        }
        with contextlib.closing(connection):
            query = "?fieldValidation=Strict" * (body is not None)
            connection.request(method, path + query, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def must(self, method, path, body=None):
        status, text = self.call(method, path, body)
        assert status < 300, text
        return json.loads(text)

    def token_of(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.must("POST", path, {"spec": {}})["status"]["token"]

    def create(self, thing, namespace=None):
        version, kind = thing["apiVersion"], thing["kind"].lower()
        group = "/api/v1" if version == "v1" else f"/apis/{version}"
        plural = kind[:-1] + "ies" if kind.endswith("y") else kind + "s"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return self.call("POST", f"{group}{scope}/{plural}", thing)

    def restricted_namespace(self):
        name, labels = (
            f"n{secrets.token_hex(4)}",
            {"pod-security.kubernetes.io/enforce": "restricted"},
        )
        thing = {
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": {"name": name, "labels": labels},
        }
        status, text = self.create(thing)
        assert status == 201, text
        return name

    def write_kubeconfig(self, path, token):
        cluster = {
            "server": f"https://{self._host}:{_PORT}",
            "certificate-authority": str(self._authority),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path.touch(0o600)
        path.write_text(yaml.safe_dump(config))
