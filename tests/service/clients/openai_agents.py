"""A session of OpenAI's Agents SDK in its default root, which is stopped and then resumed. It asks no model."""

import asyncio
import io
from pathlib import Path

from agents.extensions.sandbox import E2BSandboxClient, E2BSandboxClientOptions


async def main():
    client = E2BSandboxClient()
    session = await client.create(options=E2BSandboxClientOptions(sandbox_type="e2b", pause_on_exit=True))
    async with session:
        await session.write(Path("notes/a.txt"), io.BytesIO(b"kept"))
        print((await session.exec("pwd; cat notes/a.txt; echo; touch b")).stdout.decode(), end="")
    async with await client.resume(session.state) as resumed:
        print((await resumed.read(Path("notes/a.txt"))).read().decode())
        print(*sorted(Path(entry.path).name for entry in await resumed.ls(".")))


asyncio.run(main())
