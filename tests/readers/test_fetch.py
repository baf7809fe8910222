"""Every download here comes from a server on the loopback address that the test starts itself."""

import hashlib
import io
import random
import shutil
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from segrepro.catalog.definitions import Archive, DatasetDefinition
from segrepro.errors import InputError, MissingDataError
from segrepro.readers import download
from segrepro.readers.download import fetch

FILES = {"set/a.txt": b"first", "set/deep/b.bin": random.Random(0).randbytes(3000)}
PAGE = b"\n<!DOCTYPE html><title>Sign in</title>"


def tarred(files=FILES, mode="w", special=()):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
        for name, kind, target in special:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, target
            tar.addfile(entry)
    return buffer.getvalue()


def zipped(files=FILES):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def sha256(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def dataset(*archives):
    return DatasetDefinition(name="toy", reader="folder", archives=archives, terms="Research only.")


def contents(folder):
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if not path.is_dir()}
    return {name: path.read_bytes() for name, path in files.items() if not name.startswith("downloads/")}


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    bodies, asked, starts, scripts, pauses = {}, [], [], {}, []
    monkeypatch.setattr(download, "time", SimpleNamespace(sleep=pauses.append))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            """Each request takes the next step of its address's script, and the last step repeats."""
            body, script = bodies[self.path], scripts[self.path]
            step = script.pop(0) if len(script) > 1 else script[0]
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if step.get("ranges", True) else 0
            asked.append(self.path)
            starts.append(start)
            status = step.get("status", 404 if body is None else 200)
            if status == 200 and start:
                status = 206 if start < len(body) else 416
            sent = body[start:] if status < 400 else b""
            self.send_response(status)
            self.send_header("Content-Length", len(sent))
            if status == 206:
                self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
            for name, value in step.get("headers", {}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(sent[: step.get("cut")])

        def log_message(self, *arguments):
            pass

    def offer(name, body, *script):
        bodies[f"/{name}"], scripts[f"/{name}"] = body, list(script) or [{}]
        return f"http://127.0.0.1:{http.server_port}/{name}"

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(offer=offer, asked=asked, starts=starts, pauses=pauses)
        http.shutdown()


@pytest.fixture
def fetch_local(tmp_path, data):
    def run(filename, content, **fields):
        (tmp_path / filename).write_bytes(content)
        fetch(dataset(Archive(filename=filename, urls=(), **fields)), data, [tmp_path / filename])

    return run


@pytest.mark.parametrize(
    ("name", "body"), [("x.tar", tarred()), ("x.tgz", tarred(mode="w:gz")), ("x.zip", zipped())], ids="tgz"
)
def test_a_download_is_verified_unpacked_and_not_repeated(server, data, capsys, name, body):
    urls = (server.offer(name, body),)
    definition = dataset(Archive(filename=name, urls=urls, checksum=sha256(body), size_bytes=len(body)))
    fetch(definition, data, [])
    assert contents(data) == FILES
    assert "Research only." in capsys.readouterr().err

    (data / "set/a.txt").unlink()
    fetch(definition, data, [])
    (data / "downloads" / name).unlink()
    fetch(definition, data, [])
    assert contents(data) == FILES and len(server.asked) == 1


def test_a_lone_file_is_put_in_its_folder(server, data):
    body = bytes(3 * 2**20)
    checksum = "md5:" + hashlib.md5(body).hexdigest().upper()
    archive = Archive(filename="x.mat", urls=(server.offer("x", body),), checksum=checksum, into="a/b")
    fetch(dataset(archive), data, [])
    assert contents(data) == {"a/b/x.mat": body}


@pytest.mark.parametrize("checked", [True, False])
def test_mirrors_are_tried_in_turn(server, data, checked):
    body = zipped()
    bad = {"gone": None, "page": PAGE, "short": body[:-40], "empty": b""}
    urls = tuple(server.offer(name, content) for name, content in bad.items())
    archive = Archive(filename="x.zip", urls=urls, checksum=sha256(body) if checked else None)
    short = "checksum" if checked else "cut short"
    with pytest.raises(InputError, match=f"(?s)404.*web page.*{short}.*is empty.*--archive"):
        fetch(dataset(archive), data, [])
    assert [path.name for path in data.rglob("*") if path.name != ".lock"] == ["downloads"]

    fetch(dataset(archive.model_copy(update={"urls": (*urls, server.offer("good", body))})), data, [])
    assert contents(data) == FILES


def fetch_from(data, body, *urls, checked=True):
    fetch(dataset(Archive(filename="x.tgz", urls=urls, checksum=sha256(body) if checked else None)), data, [])
    assert contents(data) == FILES
    assert {path.name for path in (data / "downloads").iterdir()} - {".lock"} == {"x.tgz", "x.tgz.files"}


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize(
    ("script", "starts", "pauses"),
    [
        ([{"cut": 3000}, {}], [0, 3000], []),
        ([{"cut": 500}], list(range(0, 3001, 500)), []),
        ([{"status": 503}, {}], [0, 0], [1]),
        ([{"cut": 700}, {"status": 429, "headers": {"Retry-After": "9"}}, {}], [0, 700, 700], [9]),
        ([{"cut": 700}, {"ranges": False}], [0, 0], []),
        ([{"headers": {"Content-Encoding": "x-gzip"}}], [0], []),
        ([{"cut": 700, "headers": {"Content-Encoding": "gzip"}}, {}], [0, 700], []),
    ],
)
def test_a_troubled_download_arrives_byte_for_byte(server, data, script, starts, pauses, checked):
    body = tarred(mode="w:gz")
    fetch_from(data, body, server.offer("x", body, *script), checked=checked)
    assert (data / "downloads/x.tgz").read_bytes() == body
    assert (server.starts, server.pauses) == (starts, pauses)


@pytest.mark.parametrize(
    ("checked", "later", "starts"),
    [(True, "x", [900]), (True, "mirror", [900]), (False, "x", [900]), (False, "mirror", [900, 0])],
)
def test_the_next_command_goes_on_only_with_the_same_file(server, data, checked, later, starts):
    body = tarred(mode="w:gz")
    urls = (
        server.offer("x", body, {"cut": 900}, {"status": 503}),
        server.offer("page", PAGE, {"ranges": False}),
    )
    with pytest.raises(InputError, match=r"(?s)503.*web page.*first 900 bytes are kept"):
        fetch_from(data, body, *urls, checked=checked)
    assert server.pauses == [1, 4, 15] and server.asked.count("/page") == 1
    server.starts.clear()
    fetch_from(data, body, server.offer(later, body), checked=checked)
    assert server.starts == starts


def test_a_file_that_changed_on_the_server_is_not_spliced(server, data):
    body = tarred(mode="w:gz")
    url = server.offer("x", body, {"cut": 900, "headers": {"ETag": "old"}}, {"headers": {"ETag": "new"}})
    fetch_from(data, body, url, checked=False)
    assert server.starts == [0, 900, 0]


def test_one_mirrors_bad_start_does_not_condemn_the_next(server, data):
    body = tarred(mode="w:gz")
    bad = server.offer("bad", bytes(len(body)), {"cut": 900}, {"status": 404})
    fetch_from(data, body, bad, server.offer("good", body))
    assert server.starts == [0, 900, 900, 0]


def test_a_renamed_local_archive_is_known_by_its_checksum(server, tmp_path, data):
    body, local = zipped(), tmp_path / "x (1).zip"
    local.write_bytes(body)
    other = Archive(filename="y.mat", urls=(server.offer("y", b"y"),))
    definition = dataset(
        other, Archive(filename="x.zip", urls=(server.offer("x", body),), checksum=sha256(body))
    )
    fetch(definition, data, [local])
    assert contents(data) == FILES | {"y.mat": b"y"} and server.asked == ["/y"] and local.exists()

    local.write_bytes(b"something else")
    with pytest.raises(InputError, match=r"none of toy's archives.*y\.mat, x\.zip"):
        fetch(definition, data, [local])


def test_an_archive_behind_a_login_is_explained_and_never_requested(server, data, capsys):
    private = Archive(filename="test.tar", urls=(server.offer("private", PAGE),), login=True)
    with pytest.raises(MissingDataError, match=r"needs a login.*--archive test\.tar"):
        fetch(dataset(private), data, [])
    fetch(dataset(private, Archive(filename="x.tar", urls=(server.offer("x", tarred()),))), data, [])
    assert contents(data) == FILES and server.asked == ["/x"]
    assert "test.tar needs a login" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("page.mat", PAGE, "web page"),
        ("between.tar", tarred()[:1024], "cut short"),
        ("header.tar", tarred()[:1200], "cut short"),
        ("within.tar", tarred()[:2000], "cut short"),
        ("trailer.tgz", tarred(mode="w:gz")[:-4], "cut short"),
        ("flipped.zip", zipped().replace(b"first", b"worst"), "damaged"),
        ("up.tar", tarred(FILES | {"set/../../../../out": b"x"}), "path outside"),
        ("up.zip", zipped(FILES | {"..\\..\\..\\out": b"x"}), "path outside"),
        ("link.tar", tarred(special=[("set/l", tarfile.SYMTYPE, "../../out")]), "link.*outside"),
        ("hard.tar", tarred(special=[("set/l", tarfile.LNKTYPE, "../out")]), "link.*outside"),
        ("loop.tar", tarred(special=[("set/l", tarfile.SYMTYPE, "l")]), "not a plain file"),
        ("pipe.tar", tarred(special=[("set/p", tarfile.FIFOTYPE, "")]), "not a plain file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_leaves_nothing(fetch_local, tmp_path, data, name, body, message):
    with pytest.raises(InputError, match=f"{name} .*{message}"):
        fetch_local(name, body)
    assert {path.name for path in tmp_path.rglob("*")} <= {name, "data", "downloads", ".lock"}


def test_an_absolute_path_is_refused(fetch_local, tmp_path):
    body = tarred({str(tmp_path / "out"): b"x"})
    with pytest.raises(InputError, match="path outside"):
        fetch_local("x.tar", body, checksum=sha256(body))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"into": "../out"}, "inside the data"), ({"checksum": "abc"}, "sha256:"), ({"size_bytes": 5}, "of 5")],
)
def test_an_archive_is_held_to_its_definition(fetch_local, fields, message):
    with pytest.raises(InputError, match=message):
        fetch_local("x.zip", zipped(), **fields)


def test_links_within_the_archive_are_kept(fetch_local, data):
    links = [("set/deep/soft", tarfile.SYMTYPE, "../a.txt"), ("hard", tarfile.LNKTYPE, "set/a.txt")]
    fetch_local("x.tar", tarred(special=links))
    assert contents(data) == FILES | {"set/deep/soft": b"first", "hard": b"first"}


def test_existing_files_are_kept(fetch_local, data, capsys):
    (data / "set").mkdir(parents=True)
    (data / "set/a.txt").write_bytes(b"mine")
    fetch_local("x.tar", tarred())
    assert contents(data) == FILES | {"set/a.txt": b"mine"}
    assert "Kept 1 of your files" in capsys.readouterr().err


def test_nothing_is_moved_in_if_a_file_is_in_the_way(fetch_local, data):
    (data / "set").mkdir(parents=True)
    (data / "set/deep").write_bytes(b"mine")
    with pytest.raises(InputError, match="deep is in the way"):
        fetch_local("x.tar", tarred(FILES | {"earlier/c": b"c"}))
    assert contents(data) == {"set/deep": b"mine"} and not (data / "earlier").exists()


def test_nothing_is_unpacked_until_every_archive_has_come(server, data):
    good = Archive(filename="x.tar", urls=(server.offer("x", tarred()),))
    with pytest.raises(InputError, match=r"Could not download y\.tar"):
        fetch(dataset(good, Archive(filename="y.tar", urls=(server.offer("y", None),))), data, [])
    assert contents(data) == {} and (data / "downloads/x.tar").exists()


def test_an_archive_too_large_for_the_disk_is_refused_at_once(fetch_local, data, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(InputError, match="3,005 bytes, and the disk has 100 free"):
        fetch_local("x.tar", tarred())
    assert contents(data) == {}
