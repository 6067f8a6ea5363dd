"""A real S3 server, MinIO, on loopback or in a network namespace of the test's."""

import os
import shutil
import socket
import subprocess
import urllib.request
from contextlib import suppress

import boto3

from fetchml_ray.content.bucket import Bucket
from tests import needs
from tests.lab import until

KEY, SECRET = "key-of-the-tests", "secret-of-the-tests"


class S3Server:
    address = "s3://lab/fetchml"

    def __init__(self, folder, ip="127.0.0.1"):
        needs.need(shutil.which("minio"), "minio", "micromamba install minio-server")
        with socket.create_server((ip, 0)) as probe:
            self.host = f"{ip}:{probe.getsockname()[1]}"
        self._folder, self._process = folder, None
        self.variables = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http://{self.host}",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __enter__(self):
        self.start()
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://{self.host}",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
        )
        self.client.create_bucket(Bucket="lab")
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        if self._process:
            return
        variables = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        variables |= dict.fromkeys(
            ("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off"
        )
        self._process = subprocess.Popen(
            ["minio", "server", "--address", self.host, self._folder / "data"],
            env={**variables, "PATH": os.environ["PATH"], "HOME": str(self._folder)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        until(self._is_ready)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    @property
    def pid(self):
        return self._process.pid

    def bucket(self, address=address, **variables):
        return Bucket(address, {**self.variables, **variables})

    def uploads(self):
        """The folders of the uploads that are under way."""
        return list(self._folder.glob("data/.minio.sys/multipart/*/*"))

    def _is_ready(self):
        with suppress(OSError), urllib.request.urlopen(f"http://{self.host}/minio/health/cluster"):
            return True
        return False
