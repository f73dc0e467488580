"""A private certificate authority."""

import ssl

import trustme


class Authority:
    """`file` holds its own certificate, and `issued` a key and a certificate for 127.0.0.1 and mcp.test."""

    def __init__(self, folder):
        authority, self.file, self.issued = trustme.CA(), folder / "ca.pem", folder / "issued.pem"
        authority.cert_pem.write_to_path(self.file)
        authority.issue_cert("127.0.0.1", "mcp.test").private_key_and_cert_chain_pem.write_to_path(self.issued)
        self.client_context = ssl.create_default_context(cafile=self.file)
        self.server_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.server_context.load_cert_chain(self.issued)
