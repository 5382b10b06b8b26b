"""Images for tests: layers, manifests, and the archives that hold them."""

import functools
import gzip
import hashlib
import io
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

from support import missing

from kidglove.storage.images.manifests import architecture

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"


def program(name):
    return shutil.which(name, path="/usr/bin:/bin:/usr/sbin") or missing(f"{name} is not installed")


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def entry(name, content=b"", *, kind=tarfile.REGTYPE, to="", mode=None, owner=0, **fields):
    info = tarfile.TarInfo(name)
    info.type = tarfile.DIRTYPE if name.endswith("/") else kind
    info.mode = mode or (0o755 if info.isdir() else 0o644)
    info.size, info.linkname, info.uid, info.gid = len(content), str(to), owner, owner
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def link(name, to):
    return entry(name, kind=tarfile.SYMTYPE, to=to)


def hard_link(name, to):
    return entry(name, kind=tarfile.LNKTYPE, to=to)


def tar(*entries):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for info, content in entries:
            archive.addfile(info, io.BytesIO(content))
    return packed.getvalue()


def zipped(content):
    return gzip.compress(content, 1, mtime=0)


def zstd(content):
    return subprocess.run([program("zstd"), "-1"], input=content, capture_output=True, check=True).stdout


@functools.cache
def busybox():
    """A root filesystem with neither Python nor bash."""
    applets = subprocess.run([program("busybox"), "--list"], capture_output=True, text=True, check=True).stdout.split()
    return tar(
        *map(entry, ("bin/", "etc/", "home/", "var/")),
        entry("root/", mode=0o700),
        entry("tmp/", mode=0o1777),
        entry("bin/busybox", Path(program("busybox")).read_bytes(), mode=0o755),
        *(link(f"bin/{name}", "busybox") for name in applets if name != "busybox"),
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n"),
        entry("etc/group", b"root:x:0:\napp:x:1000:\n"),
        entry("etc/shadow", b"root:!:::::::\n", mode=0o600),
        entry("home/app/", mode=0o700, owner=1000),
        entry("home/app/notes", b"mine", mode=0o600, owner=1000),
    )


class Made:
    """An image from plain layers, lowest first. `settings` are those of an OCI configuration, such as Env."""

    def __init__(self, *layers, compress=zipped, machine=None, claimed=None, **settings):
        self.layers = layers
        self.platform = {"os": "linux", "architecture": machine or architecture()}
        root = {"type": "layers", "diff_ids": claimed or list(map(digest, layers))}
        self.configuration = json.dumps(self.platform | {"config": settings, "rootfs": root}).encode()
        self.id = digest(self.configuration).removeprefix("sha256:")
        self.packed = list(map(compress, layers))
        self.blobs = {digest(blob): blob for blob in (self.configuration, *self.packed)}
        document = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": describe(self.configuration, "application/vnd.oci.image.config.v1+json"),
            "layers": [describe(blob, "application/vnd.oci.image.layer.v1.tar+gzip") for blob in self.packed],
        }
        self.manifest = json.dumps(document).encode()


def describe(content, kind):
    return {"mediaType": kind, "digest": digest(content), "size": len(content)}


def index(*images):
    entries = [describe(image.manifest, MANIFEST) | {"platform": image.platform} for image in images]
    return json.dumps({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries}).encode()


def oci_archive(*images):
    blobs = {digest(blob): blob for image in images for blob in (image.manifest, *image.blobs.values())}
    return tar(
        *(entry(f"blobs/{name.replace(':', '/')}", blob) for name, blob in blobs.items()),
        entry("oci-layout", b'{"imageLayoutVersion": "1.0.0"}'),
        entry("index.json", index(*images)),
    )


def docker_archive(images):
    """As `docker save` wrote it before version 25, where a repeated layer is a link. `images` are by name."""
    members, listed, first_place = [], [], {}
    for name, image in images.items():
        paths = [f"{image.id[:60]}{position:04}/layer.tar" for position in range(len(image.layers))]
        for path, layer in zip(paths, image.layers, strict=True):
            first = first_place.setdefault(layer, path)
            members.append(entry(path, layer) if first == path else link(path, f"../{first}"))
        members.append(entry(f"{image.id}.json", image.configuration))
        listed.append({"Config": f"{image.id}.json", "RepoTags": [name], "Layers": paths})
    return tar(*members, entry("manifest.json", json.dumps(listed).encode()))


def files_of(image):
    """Each path in an Image's root, with a file's content, a link's target, or None for anything else."""
    root = Path(image.mounts[0].layers[0])
    return {
        str(path.relative_to(root)): os.readlink(path)
        if path.is_symlink()
        else path.read_bytes()
        if path.is_file()
        else None
        for path in root.rglob("*")
    }
