"""Paused sandboxes and snapshots in a real S3-compatible store, SeaweedFS."""

import json
import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from e2b import Sandbox
from service.serving import said
from support import PEERS, eventually, missing

from kidglove.service.stored_snapshots import StoreError, open_store

KEY_ID, SECRET = "test-key", "the-stores-own-secret"
WEED = shutil.which("weed", path=f"{PEERS}/seaweedfs/bin:{os.environ['PATH']}")


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture
def s3(tmp_path):
    """A client of the store, which has the empty bucket `state`."""
    if not WEED:
        missing(f"SeaweedFS: micromamba create -p {PEERS}/seaweedfs -c conda-forge seaweedfs")
    folder = tmp_path / "weed"
    folder.mkdir()
    login = {"name": "test", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [login]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    argv = [
        *(WEED, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-s3.config=s3.json"),
        *("-master.telemetry=false", "-s3.port.iceberg=0", "-filer.localSocket=filer", "-s3.localSocket=s3"),
        *("-master.peers=none", "-master.volumeSizeLimitMB=100", "-volume.max=30"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    client = boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{ports['s3.port']}",
        aws_access_key_id=KEY_ID,
        aws_secret_access_key=SECRET,
        region_name="us-east-1",
        config=Config(proxies={}, retries={"total_max_attempts": 1}),
    )

    def is_ready():
        assert weed.poll() is None, (folder / "log").read_text()[-2000:]
        with suppress(BotoCoreError, ClientError):
            return client.create_bucket(Bucket="state")

    variables = {"HOME": str(folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # Further volumes come only after 10 s.
    with (folder / "log").open("w") as log:
        weed = subprocess.Popen(argv, cwd=folder, env=variables, stdout=log, stderr=log)
    try:
        eventually(is_ready, 90)
        yield client
    finally:
        weed.kill()
        weed.wait()


@pytest.mark.timeout(300)
def test_state_lies_in_the_bucket_and_survives_kill_9(own_server, s3, monkeypatch, tmp_path):
    def objects():
        return {each["Key"]: each["Size"] for each in s3.list_objects_v2(Bucket="state").get("Contents", ())}

    config = 'store = "s3://state/some/prefix"'
    login = {"AWS_ENDPOINT_URL": s3.meta.endpoint_url, "AWS_ACCESS_KEY_ID": KEY_ID, "AWS_REGION": "us-east-1"}
    for name, value in (login | {"AWS_SECRET_ACCESS_KEY": "wrong"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StoreError, match="cannot list the store"):
        open_store("s3://state", "instance", str(tmp_path)).names()
    server = own_server(config, **login, AWS_SECRET_ACCESS_KEY=SECRET)
    with server:
        box = Sandbox.create(**server.options())
        box.files.write("f", "early")
        snapshot = box.create_snapshot()
        digest = said(box, "head -c 6M /dev/urandom | tee big | sha256sum")  # enough for an upload in parts
        assert SECRET not in said(box, "env")
        box.pause()
        server.stop(signal.SIGKILL)
    kept = objects()
    assert len(kept) == 2 and max(kept.values()) > 6 << 20 and server.stored() == []
    own_folder = min(kept).rpartition("/")[0]
    assert own_folder.startswith("some/prefix/")
    for key in (f"{own_folder}/stray", "some/prefix/another-server/snapshot"):
        s3.put_object(Bucket="state", Key=key, Body=b"")
    with server:
        assert said(box.connect(), "sha256sum < big") == digest
        assert Sandbox.create(snapshot.snapshot_id, **server.options()).files.read("f") == "early"
        assert box.kill() and Sandbox.delete_snapshot(snapshot.snapshot_id, **server.options())
        assert list(objects()) == ["some/prefix/another-server/snapshot"]
        assert SECRET not in server.log_file.read_text()
