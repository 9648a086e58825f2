"""The Secrets of a release with mutual TLS and a token, and what its callers need."""

import trustme

from shardbag.transport.security import Tls

TOKEN = "open-sesame"
VALUES = {
    "tls": {"secretName": "certificate", "mutual": True},
    "token": {"secretName": "callers", "key": "bearer"},
}


class Credentials:
    def __init__(self, server_name, folder):
        ca = trustme.CA()
        identity = ca.issue_cert(server_name)
        pems = {
            "ca.crt": ca.cert_pem,
            "tls.crt": identity.cert_chain_pems[0],
            "tls.key": identity.private_key_pem,
        }
        self.secrets = {
            "certificate": {key: pem.bytes().decode() for key, pem in pems.items()},
            "callers": {"bearer": TOKEN},
        }
        self._folder = folder
        files = (self.file({"name": "certificate", "key": key}) for key in pems)
        self.tls = Tls(*files, server_name)

    def file(self, selector):
        """A file with the value that a SecretKeySelector names."""
        path = self._folder / f"{selector['name']}-{selector['key']}"
        path.write_text(self.secrets[selector["name"]][selector["key"]])
        return str(path)
