"""The SSH provider keeps the contract, on a real sshd."""

import pytest

from podlease.testing import ProviderContract


class TestSsh(ProviderContract):
    @pytest.fixture(autouse=True)
    def _host(self, ssh):
        self.ssh = ssh
        ssh.add_host()

    def make_provider(self):
        return self.ssh.provider()
