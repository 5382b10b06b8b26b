"""LangChain's standard tests for a sandbox."""

import pytest
from e2b import Sandbox
from langchain_e2b import E2BSandbox
from langchain_tests import integration_tests


class TestSandbox(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with Sandbox.create() as box:
            yield E2BSandbox(sandbox=box)
