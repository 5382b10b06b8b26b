"""Templates built with E2B's SDKs."""

import base64
import json
import os
import shutil
import subprocess
import tarfile

import pytest
from e2b import BuildException, Sandbox, SandboxException, Template, wait_for_file
from service.serving import Server, said, tenant
from storage.images.image_files import MANIFEST, Made, busybox, entry, link, tar
from storage.images.registries import BASIC, LOGIN, serving
from support import PEERS, eventually, missing, processes_with

from kidglove import KidgloveError
from kidglove.service.builds.uploads import Upload, files_in

ACCOUNTS = b"root:x:0:0::/root:/bin/sh\nuser:x:1234:1234::/home/user:/bin/sh\n"


def base(**options):
    return Template(**options).from_base_image()


@pytest.fixture
def build(sdk):
    """Returns the log."""
    made = []

    def run(template, name="app", owner="default", **options):
        made.append((name.partition(":")[0], owner))
        return log_of(sdk, template, name, owner, **options)

    yield run
    for name, owner in made:
        sdk.request("DELETE", f"/templates/{name}", owner)


def log_of(server, template, name, owner="default", **options):
    lines = []
    Template.build(
        template, name, on_build_logs=lambda line: lines.append(line.message), **server.options(owner), **options
    )
    return "\n".join(lines)


def test_a_sandbox_starts_with_what_the_steps_made(build, tmp_path, has_users):
    (tmp_path / "src/deep").mkdir(parents=True)
    (tmp_path / "src/deep/it's.txt").write_text("deep\n")
    (tmp_path / "tool").write_text("#!/bin/sh\necho tool\n")
    template = (
        base(file_context_path=tmp_path)
        .set_envs({"WORDS": 'a "b" \\c', "PATH": "/srv/app/bin:$PATH"})
        .set_workdir("/srv/app")
        .copy("src", "lib")
        .copy("tool", "bin/", mode=0o755)
        .run_cmd("tool > made; sudo true && echo said $USER")
        .run_cmd("echo root > /etc/built", user="root")
        .set_start_cmd("sleep 0.1; echo $EXTRA > /tmp/up; exec sleep 1000", wait_for_file("/tmp/up"))
    )
    assert Template.exists("base") and not Template.exists("app")
    assert "\nsaid user\n" in build(template, memory_mb=256)
    assert Template.exists("app") and Sandbox.list().next_items() == Sandbox.list_snapshots().next_items() == []
    box = Sandbox.create("app", envs={"EXTRA": "extra"})
    shown = said(box, 'pwd; cat lib/deep/* made /etc/built /tmp/up; echo "$WORDS"; tool')
    assert shown == '/srv/app\ndeep\ntool\nroot\nextra\na "b" \\c\ntool\n'
    assert box.get_info().memory_mb == 256
    if has_users:
        assert said(box, "stat -c %U . lib/deep made /etc/built").split() == ["user", "user", "user", "root"]
    assert said(Sandbox.create(box.create_snapshot().snapshot_id), "pwd") == "/srv/app\n"


def test_steps_are_cached_for_their_tenant_alone(build, sdk, tmp_path):
    def stamps(owner="default", **options):
        template = base(file_context_path=tmp_path).run_cmd("date +%N > a").copy("f", "f").run_cmd("date +%N > b")
        log = build(template, owner=owner, **options)
        return *said(Sandbox.create("app", **sdk.options(owner)), "cat a b").split(), log

    (tmp_path / "f").write_text("one")
    first, again = stamps(), stamps()
    assert first[:2] == again[:2] and again[2].count("CACHED") == 3 and "Skipping upload" in again[2]
    assert not Template.exists("app", **sdk.options("rival"))
    assert "CACHED" not in (log := stamps("rival")[2]) and "Uploaded" in log
    (tmp_path / "f").write_text("two")
    changed = stamps()
    assert changed[0] == first[0] and changed[1] != first[1]
    assert stamps(skip_cache=True)[0] != first[0]


def test_a_failure_names_its_step_and_leaves_the_last_template(build, sdk):
    build(base().set_user("root").run_cmd("echo good > /etc/f"), tags=["default", "v1"])
    for template, words in (
        (base().run_cmd("true").run_cmd("echo no luck; exit 3"), r"step 2, RUN .* exit code 3\nno luck"),
        (base().set_start_cmd("echo crashed; exit 4", "false"), r"start command ended with exit code 4\ncrashed"),
        (Template().from_template("absent"), "'absent' was not found"),
        (Template().from_image("not a name"), "not an image's name"),
    ):
        with pytest.raises(BuildException, match=words):
            build(template)
    with pytest.raises(BuildException, match="operator's templates"):
        build(base(), "base")
    assert Sandbox.list().next_items() == [] and len(sdk.stored()) == 1
    sdk.request("DELETE", "/templates/app:default", "default")
    build(Template().from_template("app:v1").run_cmd("echo $USER >> /etc/f"), "child")
    assert said(Sandbox.create("child"), "cat /etc/f; echo $USER") == "good\nroot\nroot\n"


def test_a_build_is_held_to_the_operators_policy_and_quotas(build, sdk, origin):
    fetch = f"curl -sf http://one.test:{origin.port}/page > page"
    build(Template().from_template("online").run_cmd(f'{fetch}; test -z "$FROM_TEMPLATE"'))
    assert Sandbox.create("app").files.read("page") == "from outside"
    for template, options, words in (
        (base().run_cmd(fetch), {}, "exit code"),
        (Template().from_template("online").run_cmd("shred page"), {}, "shred"),
        (Template().from_template("online"), {"memory_mb": 512}, "cannot widen"),
        (Template().from_template("online"), {"owner": "rival"}, "was not found"),
    ):
        with pytest.raises(Exception, match=words):
            build(template, **options)
    build(base(), owner="small", tags=["a", "b", "c"])
    for refused in (
        lambda: build(base(), "more", "small"),
        lambda: Sandbox.create(**sdk.options("small"), retries=0),
    ):
        with pytest.raises(SandboxException, match="quota of 3"):
            refused()


def test_builds_and_upload_links_are_their_tenants_own(sdk):
    made = sdk.request("POST", "/v3/templates", "default", json={"name": "mine"}).json()
    path, files = f"/templates/mine/builds/{made['buildID']}", f"/templates/mine/files/{'a' * 64}"
    for method, each in (("GET", f"{path}/status"), ("POST", f"/v2{path}"), ("GET", files)):
        assert sdk.request(method, each, "rival").status_code == 404
    url = sdk.request("GET", files, "default").json()["url"]
    links = (url.replace("/default/", "/rival/"), url.replace("a" * 64, "b" * 64), url)
    assert [sdk.follow("PUT", each, content=b"x").status_code for each in links] == [401, 401, 200]
    for step in ({"type": "ADD", "args": ["a"]}, {"type": "RUN"}, {"type": "COPY", "args": ["a", "b"]}, 7):
        answer = sdk.request("POST", f"/v2{path}", "default", json={"fromTemplate": "base", "steps": [step]})
        assert answer.status_code == 400, step


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (tar(entry("../out", b"x")), "leads out"),
        (tar(link("a", "/etc"), entry("a/b", b"x")), "both a file and a folder"),
        (tar(entry("pipe", kind=tarfile.FIFOTYPE)), "not a file"),
        (b"nonsense", "not a whole tar"),
    ],
    ids=["outside", "through a link", "fifo", "nonsense"],
)
def test_a_bad_upload_is_refused(tmp_path, content, words):
    (tmp_path / "upload").write_bytes(content)
    with pytest.raises(KidgloveError, match=words):
        files_in(Upload(str(tmp_path / "upload"), "", 0))


@pytest.mark.slow
def test_builds_wait_their_turn_and_a_template_outlasts_a_restart(own_server):
    server, marker = own_server(tenant("one", builds=1) + tenant("none", builds=0)), f"67{os.getpid()}"
    with server:
        options = server.options("one")
        log_of(server, base().set_envs({"V": "v"}).set_start_cmd("echo $V > up", wait_for_file("up")), "app", "one")
        with pytest.raises(Exception, match="may not build"):
            log_of(server, base(), "app", "none")
        slow = [Template.build_in_background(base().run_cmd(f"sleep {marker}"), name, **options) for name in "ab"]
        eventually(lambda: processes_with(marker))
        assert [Template.get_build_status(each, **options).status.value for each in slow] == ["building", "waiting"]
        assert server.stop() == 0 and not processes_with(marker)
    with server:
        assert [Template.exists(name, **options) for name in ("app", "a")] == [True, False]
        assert Sandbox.create("app", **options).files.read("up") == "v\n"


@pytest.mark.slow
def test_an_image_is_pulled_with_the_tenants_login_from_allowed_hosts_only(empty_state, tmp_path):
    bash = entry("bin/bash", b'#!/bin/sh\nexec /bin/sh "$@"\n', mode=0o755)
    image = Made(busybox(), tar(bash))
    own = Made(
        *image.layers,
        tar(entry("etc/own", b"own\n"), entry("etc/passwd", ACCOUNTS)),
        Env=["PATH=/bin:/usr/local/bin", "FROM_IMAGE=yes"],
    )
    claim = Made(
        tar(entry("a", b"a")), tar(entry("b", b"b")), claimed=json.loads(image.configuration)["rootfs"]["diff_ids"]
    )

    def answer(request):
        _, _, name, kind, version = request.path.split("/")
        served = claim if name == "claim" else own if version == "own" or version in own.blobs else image
        if name == "moved":
            request.answer(307, headers={"Location": f"http://{unlisted.address}{request.path}"})
        elif name == "private" and request.headers.get("Authorization") != BASIC:
            request.answer(401, headers={"WWW-Authenticate": "Basic"})
        elif kind == "manifests":
            request.answer(200, served.manifest, {"Content-Type": MANIFEST})
        else:
            request.answer(200, served.blobs[version])

    with serving(answer) as registry, serving(answer) as unlisted:
        operators = {"auths": {registry.address: {"auth": base64.b64encode(LOGIN.encode()).decode()}}}
        (tmp_path / "config.json").write_text(json.dumps(operators))
        template = f'[templates.base]\nimage = "{registry.address}/private"\npool = 0'
        config = f'{tenant("rival")}{template}\npolicy.network.setup = ["{registry.address}"]'
        server = Server(tmp_path, empty_state, config, DOCKER_CONFIG=str(tmp_path))
        with server:
            private = Template().from_image(f"{registry.address}/private:own", *LOGIN.split(":", 1))
            log_of(server, private.run_cmd("echo $FROM_IMAGE > made"), "app")
            for name, words in (
                (f"{registry.address}/private", "was refused"),
                (f"{registry.address}/claim", "digest|match"),
                (f"{registry.address}/moved", "not in network.allow"),
                (f"{unlisted.address}/open", "not in network.allow"),
            ):
                with pytest.raises(BuildException, match=words):
                    log_of(server, Template().from_image(name), "app", "rival")
            assert unlisted.seen == [] and LOGIN not in server.log_file.read_text()
        with server:
            box = Sandbox.create("app", **server.options())
            assert said(box, "cat made /etc/own") == "yes\nown\n"
            if server.logged("template")[0]["separate_users"]:
                assert said(box, "id -u; sudo id -u") == "1234\n0\n"


@pytest.mark.slow
def test_the_javascript_sdk_builds(build, sdk, tmp_path):
    if not ((node := shutil.which("node")) and (PEERS / "node_modules/e2b").exists()):
        missing("E2B's JavaScript SDK")
    build(base())  # so that it is deleted afterwards
    (tmp_path / "f").write_text("copied\n")
    script = """
        const { Sandbox, Template, waitForFile } = require("e2b");
        const template = Template({ fileContextPath: "." }).fromBaseImage()
            .copy("f", "f").setStartCmd("cp f g", waitForFile("g"));
        Template.build(template, "app").then(async () => {
            const box = await Sandbox.create("app");
            console.log(await Template.exists("app"), await Template.exists("other"), await box.files.read("g"));
        });
    """
    (tmp_path / "build.cjs").write_text(script)
    env = sdk.variables() | {"NODE_PATH": f"{PEERS}/node_modules"}
    done = subprocess.run([node, "build.cjs"], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=100)
    assert done.stdout == "true false copied\n\n", done.stderr
