"""A real S3 server, SeaweedFS, with made-up credentials. `.ci/install-clusters` installs it."""

import json
import shutil
import socket
import subprocess
from contextlib import ExitStack

from tests.harness import ROOT, wait_until
from tests.hosts import need

KEY = "test-key"
SECRET = "test-secret"
BUCKET = "bucket"
_PORTS = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


class S3Server:
    """It listens on loopback. A benchmark gives its S3 port another `host`, inside a network namespace."""

    def __init__(self, folder, host="127.0.0.1"):
        self._program = shutil.which("weed") or shutil.which("weed", path=ROOT / ".tools" / "bin")
        need(self._program, "the S3 tests need SeaweedFS; see .ci/install-clusters")
        self._folder = folder
        self._host = host
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
            self._ports = {name: sock.getsockname()[1] for name, sock in zip(_PORTS, sockets, strict=True)}
        self.endpoint = f"http://{host}:{self._ports['s3.port']}"
        # With all of these set, no client looks for credentials or a server anywhere else.
        self.variables = {
            "FSSPEC_S3_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": host,
        }

    def __enter__(self):
        import s3fs

        self._folder.mkdir()
        identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = self._ports | {
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 512,
            "volume.max": 32,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.ip.bind": self._host,
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        with open(self._folder / "log", "w") as log:
            command = [self._program, "server", *(f"-{name}={value}" for name, value in flags.items())]
            self.process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        try:
            wait_until(self._is_listening, "the S3 server")
            options = {"client_kwargs": {"region_name": "us-east-1"}, "use_listings_cache": False}
            self.files = s3fs.S3FileSystem(endpoint_url=self.endpoint, key=KEY, secret=SECRET, **options)
            self.files.call_s3("create_bucket", Bucket=BUCKET)
            self.files.pipe_file(f"{BUCKET}/ready", bytes(4096))
        except BaseException:
            self.__exit__()
            raise
        return self

    def _is_listening(self):
        assert self.process.poll() is None, (self._folder / "log").read_text()[-2000:]
        with socket.socket() as sock:
            return sock.connect_ex((self._host, self._ports["s3.port"])) == 0

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
