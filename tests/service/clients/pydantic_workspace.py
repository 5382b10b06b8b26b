"""Pydantic AI's workspace conformance suite, with every optional rule turned on."""

import pytest
from pydantic_ai.workspaces import conformance
from pydantic_ai_harness.e2b_sandbox import E2BSandboxBackend


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.anyio
class TestWorkspace(conformance.WorkspaceBackendSuite):
    @pytest.fixture
    async def backend(self):
        backend = E2BSandboxBackend()
        yield backend
        if backend.ref:
            await (await backend.get_sandbox()).kill()

    @pytest.fixture
    def fresh_backend(self):
        return E2BSandboxBackend

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: E2BSandboxBackend(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        async def destroy(backend):
            await (await backend.get_sandbox()).kill()

        return destroy
